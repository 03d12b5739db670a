#include "tests/support/server_process.h"

#include <fcntl.h>
#include <netdb.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kStartTimeout(120);
constexpr std::chrono::milliseconds kPollInterval(2);

std::vector<std::string> WithDefaults(std::vector<std::string> flags) {
  const std::vector<std::string> defaults = {"--backend=" + TestBackend(), "--cache-bytes=64MiB",
                                             "--listen=127.0.0.1:0",
                                             "--metrics-listen=127.0.0.1:0"};
  for (const std::string& fallback : defaults) {
    const std::string name = fallback.substr(0, fallback.find('=') + 1);
    if (std::ranges::none_of(flags, [&](const auto& flag) { return flag.starts_with(name); })) {
      flags.push_back(fallback);
    }
  }
  return flags;
}

// What lies between the first `open` in `text` and the next `close`.
std::optional<std::string> Between(const std::string& text, const std::string& open, char close) {
  const size_t found = text.find(open);
  if (found == std::string::npos) return std::nullopt;
  const size_t begin = found + open.size();
  const size_t end = text.find(close, begin);
  if (end == std::string::npos) return std::nullopt;
  return text.substr(begin, end - begin);
}

}  // namespace

std::string TestBackend() {
  const char* backend = std::getenv("MLA_TEST_BACKEND");
  return backend != nullptr && *backend != '\0' ? backend : "cpu";
}

absl::StatusOr<std::unique_ptr<ServerProcess>> ServerProcess::Spawn(
    const std::vector<std::string>& flags, const std::string& program,
    const std::function<void()>& before_exec) {
  std::string path = std::filesystem::read_symlink("/proc/self/exe").replace_filename(program);
  if (access(path.c_str(), X_OK) != 0) return absl::ErrnoToStatus(errno, path);
  std::vector<std::string> arguments = WithDefaults(flags);
  std::vector<char*> argv = {path.data()};
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  // A file rather than a pipe, so that the server never waits for a reader.
  const int log_file = memfd_create("server-log", MFD_CLOEXEC);
  if (log_file < 0) return absl::ErrnoToStatus(errno, "memfd_create");
  fcntl(log_file, F_SETFL, O_APPEND);
  const pid_t pid = fork();
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(log_file, STDOUT_FILENO);
    dup2(log_file, STDERR_FILENO);
    if (before_exec) before_exec();
    execv(argv[0], argv.data());
    _exit(127);
  }
  if (pid < 0) {
    absl::Status error = absl::ErrnoToStatus(errno, "fork");
    close(log_file);
    return error;
  }
  return std::unique_ptr<ServerProcess>(new ServerProcess(pid, log_file));
}

absl::StatusOr<std::unique_ptr<ServerProcess>> ServerProcess::Start(
    const std::vector<std::string>& flags, const std::string& program,
    const std::function<void()>& before_exec) {
  MLA_ASSIGN_OR_RETURN(std::unique_ptr<ServerProcess> server, Spawn(flags, program, before_exec));
  MLA_RETURN_IF_ERROR(server->AwaitReady([&] { return server->Log(); }));
  return server;
}

absl::Status ServerProcess::AwaitReady(const std::function<std::string()>& log) {
  const Clock::time_point deadline = Clock::now() + kStartTimeout;
  while (Clock::now() < deadline && !Wait(kPollInterval)) {
    if (const auto ready = Between(log(), R"("message":"ready")", '\n')) {
      address_ = Between(*ready, R"("listen":")", '"').value_or("");
      metrics_address_ = Between(*ready, R"("metrics_listen":")", '"').value_or("");
      return absl::OkStatus();
    }
  }
  return absl::UnavailableError("the server did not become ready:\n" + Log());
}

ServerProcess::~ServerProcess() {
  if (!exit_code_) {
    Signal(SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  close(log_file_);
}

std::string ServerProcess::Log() const {
  std::string log;
  std::array<char, 4096> chunk;
  for (ssize_t got; (got = pread(log_file_, chunk.data(), chunk.size(), log.size())) > 0;) {
    log.append(chunk.data(), got);
  }
  return log;
}

absl::StatusOr<std::string> ServerProcess::Scrape(const std::string& path) const {
  const size_t colon = metrics_address_.rfind(':');
  std::string host = metrics_address_.substr(0, colon);
  if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* address = nullptr;
  if (getaddrinfo(host.c_str(), &metrics_address_[colon + 1], &hints, &address) != 0) {
    return absl::InvalidArgumentError(metrics_address_ + " is not an address");
  }
  const absl::Cleanup freer = [&] { freeaddrinfo(address); };
  const int connection = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connection < 0) return absl::ErrnoToStatus(errno, "socket");
  const absl::Cleanup closer = [&] { close(connection); };
  const std::string request = "GET " + path + " HTTP/1.0\r\n\r\n";
  if (connect(connection, address->ai_addr, address->ai_addrlen) != 0 ||
      send(connection, request.data(), request.size(), MSG_NOSIGNAL) < 0) {
    return absl::ErrnoToStatus(errno, metrics_address_);
  }
  std::string reply;
  std::array<char, 4096> chunk;
  for (ssize_t got; (got = read(connection, chunk.data(), chunk.size())) > 0;) {
    reply.append(chunk.data(), got);
  }
  const size_t body = reply.find("\r\n\r\n");
  if (Between(reply, " ", ' ') != "200" || body == std::string::npos) {
    return absl::UnknownError("GET " + path + " gave: " + reply);
  }
  return reply.substr(body + 4);
}

absl::StatusOr<double> ServerProcess::Metric(const std::string& series) const {
  MLA_ASSIGN_OR_RETURN(const std::string page, Scrape());
  const std::optional<std::string> sample = Between(page, "\n" + series + " ", '\n');
  if (!sample) return absl::NotFoundError("no series " + series);
  return std::stod(*sample);
}

double ServerProcess::CpuSeconds() const {
  clockid_t clock = 0;
  timespec time = {};
  if (clock_getcpuclockid(pid_, &clock) != 0 || clock_gettime(clock, &time) != 0) return NAN;
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

void ServerProcess::Signal(int signal) const {
  if (!exit_code_) kill(pid_, signal);
}

std::optional<int> ServerProcess::Wait(std::chrono::milliseconds timeout) {
  const Clock::time_point deadline = Clock::now() + timeout;
  while (!exit_code_) {
    if (int status = 0; waitpid(pid_, &status, WNOHANG) == pid_) {
      exit_code_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    } else if (Clock::now() >= deadline) {
      break;
    } else {
      std::this_thread::sleep_for(kPollInterval);
    }
  }
  return exit_code_;
}

}  // namespace mla
