// A fixture with a scratch folder, in which tests run Python and our own commands.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace mla {

struct Outcome {
  int exit_code = -1;  // Or minus the signal that ended the program.
  std::string out;
  std::string err;
};

// Each test runs with a new, empty folder as its working directory.
class Workspace : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  // One program at a time.
  pid_t Spawn(std::vector<std::string> command) const;
  Outcome Finish(pid_t child) const;
  std::string ErrorsSoFar() const { return ReadFile(folder_ / "err"); }

  // The command line that runs mla-client against `target`.
  static std::vector<std::string> Command(const std::string& target,
                                          std::vector<std::string> words);

  // Runs `code` with numpy imported as np. Succeeds if it raises nothing.
  testing::AssertionResult Python(const std::string& code) const;
  // Makes Python() use the environment that scripts/test makes. False unless that has `package`.
  bool UsePythonWith(const std::string& package);

  static std::string ReadFile(const std::filesystem::path& path);
  static void WriteFile(const std::filesystem::path& path, const std::string& bytes);
  static std::vector<std::string> FileNames();

 private:
  std::string python_ = MLA_PYTHON;
  std::filesystem::path previous_;
  std::filesystem::path folder_;
};

// Whether `condition` comes to hold within a minute.
bool Eventually(const std::function<bool()>& condition);

// Matches a status with this code whose message holds `text`.
MATCHER_P2(FailsWith, code, text, "") {
  return arg.code() == code && std::string(arg.message()).find(text) != std::string::npos;
}

}  // namespace mla
