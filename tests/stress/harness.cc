#include "tests/stress/harness.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <thread>

#include "absl/strings/match.h"

namespace mla::stress {
namespace {

std::atomic<const ServerProcess*> running_server = nullptr;
std::atomic<bool> promise_broken = false;

}  // namespace

void Fail(const std::string& message) {
  static std::mutex first_failure;
  first_failure.lock();
  Print("FAILED: %s", message);
  if (const ServerProcess* server = running_server) {
    const std::string log = server->Log();
    Print("The server's log ends:\n%s",
          log.substr(log.size() - std::min<size_t>(log.size(), 2000)));
  }
  std::_Exit(EXIT_FAILURE);
}

void Promise(bool holds, const std::string& promise) {
  if (holds) return;
  Print("FAILED: %s", promise);
  promise_broken = true;
}

bool PromisesHeld() { return !promise_broken; }

bool Eventually(const std::function<bool()>& holds, Seconds patience) {
  for (const Clock::time_point start = Clock::now(); !holds();) {
    if (Clock::now() - start > patience) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return true;
}

void InParallel(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(work, i);
}

double Quantile(std::vector<double> values, double share) {
  Require(!values.empty(), "nothing was measured");
  const auto nth = values.begin() + std::llround(share * static_cast<double>(values.size() - 1));
  std::nth_element(values.begin(), nth, values.end());
  return *nth;
}

bool IsOverload(const absl::Status& status) {
  const auto says = [&](const char* words) { return absl::StrContains(status.message(), words); };
  return absl::IsResourceExhausted(status) &&
         std::ranges::none_of(std::array{"the cache is full", "the page table is full",
                                         "max_sequences", "max_message_bytes", "larger than max"},
                              says);
}

bool IsShed(const absl::Status& status) {
  return IsOverload(status) || absl::IsUnavailable(status);
}

Server::Server(const std::vector<std::string>& flags) { Restart(flags); }

void Server::Restart(const std::vector<std::string>& flags) {
  running_server = nullptr;
  process_.reset();
  process_ = Must(ServerProcess::Start(flags));
  running_server = process_.get();
  GoOn();
}

void Server::Interrupt() {
  const std::lock_guard lock(interruption_);
  interrupted_ = true;
}

void Server::ThrowIfInterrupted() const {
  if (interrupted_) throw Interrupted();
}

std::shared_lock<std::shared_mutex> Server::Uninterrupted() const {
  std::shared_lock lock(interruption_);
  ThrowIfInterrupted();
  return lock;
}

Server::~Server() { running_server = nullptr; }

Client Server::Connect() const {
  return Must(Client::Connect(address(), {.connect_timeout = std::chrono::seconds(30),
                                          .spin_time = std::chrono::microseconds(0)}));
}

void Server::AwaitMetric(const std::string& series, double value) const {
  if (Eventually([&] { return Metric(series) == value; })) return;
  Fail(absl::StrCat(series, " stays at ", Metric(series), ", expected ", value));
}

int64_t Server::Descriptors() const {
  const std::filesystem::directory_iterator files(absl::StrCat("/proc/", process_->pid(), "/fd"));
  return std::distance(begin(files), end(files));
}

int64_t Server::StatusBytes(const std::string& key) const {
  std::ifstream file(absl::StrCat("/proc/", process_->pid(), "/status"));
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return std::stoll(line.substr(key.size())) * 1024;
  }
  return 0;
}

void Server::Stop() {
  process_->Signal(SIGTERM);
  const int exit_code = process_->Wait(std::chrono::seconds(30)).value_or(-1);
  Require(exit_code == 0, "after SIGTERM the server's exit code is ", exit_code);
  Require(!absl::StrContains(process_->Log(), "stopped before all work had finished"),
          "the server still held a call when it stopped");
}

}  // namespace mla::stress
