// The log: one JSON object to a line, on stderr. Any thread may call.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <variant>

namespace mla {

enum class LogLevel { kDebug, kInfo, kWarning, kError };

struct LogField {
  const char* name;
  std::variant<std::string, int64_t> value;  // Any bytes: they are escaped.
};

void SetLogLevel(LogLevel least);
bool IsLogged(LogLevel level);

// `message` is a fixed phrase to search for; what varies goes in `fields`.
void Log(LogLevel level, const char* message, std::initializer_list<LogField> fields = {});

}  // namespace mla
