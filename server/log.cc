#include "server/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <nlohmann/json.hpp>

namespace mla {
namespace {

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

spdlog::logger& Logger() {
  // Never destroyed: gRPC's threads may log while the process exits.
  static spdlog::logger* const logger = [] {
    auto* made = new spdlog::logger("", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern(R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l",%v)",
                      spdlog::pattern_time_type::utc);
    return made;
  }();
  return *logger;
}

}  // namespace

void SetLogLevel(LogLevel least) { Logger().set_level(ToSpdlog(least)); }

bool IsLogged(LogLevel level) { return Logger().should_log(ToSpdlog(level)); }

void Log(LogLevel level, const char* message, std::initializer_list<LogField> fields) {
  if (!IsLogged(level)) return;
  nlohmann::ordered_json entry = {{"message", message}};
  for (const LogField& field : fields) {
    std::visit([&](const auto& value) { entry[field.name] = value; }, field.value);
  }
  const std::string text =
      entry.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::ordered_json::error_handler_t::replace);
  // The pattern has already opened the object.
  Logger().log(ToSpdlog(level), spdlog::string_view_t(text.data() + 1, text.size() - 1));
}

}  // namespace mla
