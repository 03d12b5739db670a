#include "server/log.h"

#include <spdlog/async.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <chrono>
#include <nlohmann/json.hpp>
#include <thread>

namespace mla {
namespace {

constexpr size_t kMaxWaitingLines = 4096;
constexpr std::chrono::milliseconds kFlushTime(400);

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

struct AsyncLog {
  AsyncLog() {
    logger->set_pattern(R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l",%v)",
                        spdlog::pattern_time_type::utc);
  }

  const std::shared_ptr<spdlog::details::thread_pool> writer =
      std::make_shared<spdlog::details::thread_pool>(kMaxWaitingLines, /*threads_n=*/1);
  const std::shared_ptr<spdlog::logger> logger =
      std::make_shared<spdlog::async_logger>("", std::make_shared<spdlog::sinks::stderr_sink_mt>(),
                                             writer, spdlog::async_overflow_policy::overrun_oldest);
};

AsyncLog& TheLog() {
  // Never destroyed: gRPC's threads may log while the process exits.
  static AsyncLog* const log = new AsyncLog;
  return *log;
}

}  // namespace

void SetLogLevel(LogLevel least) { TheLog().logger->set_level(ToSpdlog(least)); }

bool IsLogged(LogLevel level) { return TheLog().logger->should_log(ToSpdlog(level)); }

void Log(LogLevel level, const char* message, std::initializer_list<LogField> fields) {
  if (!IsLogged(level)) return;
  nlohmann::ordered_json entry = {{"message", message}};
  for (const LogField& field : fields) {
    std::visit([&](const auto& value) { entry[field.name] = value; }, field.value);
  }
  const std::string text =
      entry.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::ordered_json::error_handler_t::replace);
  // The pattern has already opened the object.
  TheLog().logger->log(ToSpdlog(level), spdlog::string_view_t(text.data() + 1, text.size() - 1));
}

int64_t DroppedLogLines() { return static_cast<int64_t>(TheLog().writer->overrun_counter()); }

bool FlushLog() {
  // This only joins the queue. Once it has left it, the lines before it have been written.
  TheLog().logger->flush();
  const auto deadline = std::chrono::steady_clock::now() + kFlushTime;
  while (TheLog().writer->queue_size() > 0) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace mla
