#include "server/grpc/libraries.h"

#include <google/protobuf/stubs/common.h>
#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/version_info.h>

#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "server/log.h"

// Each library once had a log of its own, and later took Abseil's.
#define MLA_PROTOBUF_USES_ABSEIL_LOG (GOOGLE_PROTOBUF_VERSION >= 4022000)
#define MLA_GRPC_USES_ABSEIL_LOG (GRPC_CPP_VERSION_MINOR >= 65)

#if MLA_PROTOBUF_USES_ABSEIL_LOG
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#else
#include <google/protobuf/stubs/logging.h>
#endif

namespace mla {
namespace {

void LogForGrpc(bool important, absl::string_view detail) {
  Log(important ? LogLevel::kWarning : LogLevel::kInfo, "grpc", {{"detail", std::string(detail)}});
}

// Its only errors here are about requests that do not parse, whose senders are told.
void LogForProtobuf(bool fatal, absl::string_view detail) {
  Log(fatal ? LogLevel::kError : LogLevel::kDebug, "protobuf", {{"detail", std::string(detail)}});
}

}  // namespace

void RedirectLibraryLogs() {
#if MLA_PROTOBUF_USES_ABSEIL_LOG
  struct Sink final : absl::LogSink {
    void Send(const absl::LogEntry& entry) override {
      if (absl::StrContains(entry.source_filename(), "google/protobuf/")) {
        LogForProtobuf(entry.log_severity() == absl::LogSeverity::kFatal, entry.text_message());
      } else {
        LogForGrpc(entry.log_severity() > absl::LogSeverity::kInfo, entry.text_message());
      }
    }
  };
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
  absl::AddLogSink(new Sink);
#else
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel level, const char*, int, const std::string& message) {
        LogForProtobuf(level == google::protobuf::LOGLEVEL_FATAL, message);
      });
#endif
#if !MLA_GRPC_USES_ABSEIL_LOG
  gpr_set_log_function([](gpr_log_func_args* entry) {
    LogForGrpc(entry->severity == GPR_LOG_SEVERITY_ERROR, entry->message);
  });
#endif
}

void ConfigureRpcLibraries() {
  // Debian builds Abseil with its deadlock detector on, which slows every lock in gRPC and aborts
  // on lock orders that gRPC is known to use.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  RedirectLibraryLogs();
  // This call also keeps the linker from dropping the reflection library.
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  // Never matched by grpc_shutdown, which can take ten seconds.
  grpc_init();
}

}  // namespace mla
