// The log: one JSON object to a line, on stderr. Any thread may call, and none waits for stderr: a
// thread of the log's own writes the lines, and drops the oldest if too many are waiting.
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

int64_t DroppedLogLines();

// Waits a moment for the lines so far to be written. False if stderr has not taken them.
bool FlushLog();

}  // namespace mla
