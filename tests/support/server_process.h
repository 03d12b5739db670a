// Runs the real server as a child process, for tests that talk to it over a socket.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace mla {

// The backend that tests give to their servers: $MLA_TEST_BACKEND, or "cpu".
std::string TestBackend();

// Kills the server when it is destroyed, or when the thread that started it ends.
class ServerProcess {
 public:
  // Starts `program`, which lies beside the running one, and waits until it is ready. `flags` are
  // of the form "--name=value". Unless they say otherwise it gets TestBackend(), a cache of 64 MiB
  // and free loopback ports. If it exits instead, the error holds its log. `before_exec` runs in
  // the child, and may only make system calls.
  static absl::StatusOr<std::unique_ptr<ServerProcess>> Start(
      const std::vector<std::string>& flags = {}, const std::string& program = "mla-server",
      const std::function<void()>& before_exec = nullptr);

  // The same without the wait, for a server that is expected to exit.
  static absl::StatusOr<std::unique_ptr<ServerProcess>> Spawn(
      const std::vector<std::string>& flags, const std::string& program = "mla-server",
      const std::function<void()>& before_exec = nullptr);

  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;
  ~ServerProcess();

  // Learns the addresses from `log`, which returns all that the server has logged so far.
  absl::Status AwaitReady(const std::function<std::string()>& log);

  const std::string& address() const { return address_; }  // A gRPC target.
  const std::string& metrics_address() const { return metrics_address_; }
  pid_t pid() const { return pid_; }

  // All that it has written to stdout and stderr.
  std::string Log() const;

  // The body of the reply to GET `path`; an error unless that is 200.
  absl::StatusOr<std::string> Scrape(const std::string& path = "/metrics") const;

  // The sample of one series, written as in the page: `name` or `name{label="value"}`.
  absl::StatusOr<double> Metric(const std::string& series) const;

  // What it has used so far, on all its threads. NaN once it is gone.
  double CpuSeconds() const;

  void Signal(int signal) const;

  // The exit code, or 128 plus the signal that ended it. Nothing if it is still running.
  std::optional<int> Wait(std::chrono::milliseconds timeout = std::chrono::seconds(10));

 private:
  ServerProcess(pid_t pid, int log_file) : pid_(pid), log_file_(log_file) {}

  const pid_t pid_;
  const int log_file_;
  std::optional<int> exit_code_;
  std::string address_;
  std::string metrics_address_;
};

}  // namespace mla
