#include "tests/client/workspace.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iterator>
#include <thread>

namespace mla {

void Workspace::SetUp() {
  std::string name = testing::TempDir() + "mla-client-test-XXXXXX";
  ASSERT_NE(mkdtemp(name.data()), nullptr);
  folder_ = name;
  previous_ = std::filesystem::current_path();
  std::filesystem::create_directory(folder_ / "work");
  std::filesystem::current_path(folder_ / "work");
}

void Workspace::TearDown() {
  std::filesystem::current_path(previous_);
  std::filesystem::remove_all(folder_);
}

pid_t Workspace::Spawn(std::vector<std::string> command) const {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  constexpr int kFlags = O_WRONLY | O_CREAT | O_TRUNC;
  posix_spawn_file_actions_addopen(&actions, 1, (folder_ / "out").c_str(), kFlags, 0600);
  posix_spawn_file_actions_addopen(&actions, 2, (folder_ / "err").c_str(), kFlags, 0600);
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), command[0]);
  return child;
}

Outcome Workspace::Finish(pid_t child) const {
  int status = 0;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), ReadFile(folder_ / "out"),
          ReadFile(folder_ / "err")};
}

std::vector<std::string> Workspace::Command(const std::string& target,
                                            std::vector<std::string> words) {
  words.insert(words.begin(),
               std::filesystem::read_symlink("/proc/self/exe").replace_filename("mla-client"));
  words.push_back("--target=" + target);
  return words;
}

testing::AssertionResult Workspace::Python(const std::string& code) const {
  // MLA_PYTHON in the environment serves a host that the tests were carried to.
  const char* python = std::getenv("MLA_PYTHON");
  if (python == nullptr) python = python_.c_str();
  const Outcome outcome = Finish(Spawn({python, "-c", "import numpy as np\n" + code}));
  return testing::AssertionResult(outcome.exit_code == 0) << outcome.err;
}

bool Workspace::UsePythonWith(const std::string& package) {
  if (std::filesystem::exists(MLA_TEST_VENV_PYTHON)) python_ = MLA_TEST_VENV_PYTHON;
  return Python("import " + package);
}

std::string Workspace::ReadFile(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void Workspace::WriteFile(const std::filesystem::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

std::vector<std::string> Workspace::FileNames() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(".")) {
    names.push_back(entry.path().filename());
  }
  return names;
}

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (std::chrono::steady_clock::now() < deadline) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return false;
}

}  // namespace mla
