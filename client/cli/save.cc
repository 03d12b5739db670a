#include "client/cli/save.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "absl/strings/str_format.h"
#include "client/cli/patience.h"
#include "client/lib/pause.h"
#include "kernels/base/status_macros.h"

namespace mla::cli {
namespace {

// One line that a terminal updates. Anything else gets a new one now and then.
class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (on_terminal_) std::cerr << kErase;
  }

  void Show(const v1::SaveCacheResponse& save) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_) return;
    if (!on_terminal_) next_ = now + std::chrono::seconds(5);
    std::cerr << absl::StrFormat("%ssaving: %d of %d sequences, %.1f MiB written%s",
                                 on_terminal_ ? kErase : "", save.sequences_done(),
                                 save.sequences(), save.bytes_written() / double{1 << 20},
                                 on_terminal_ ? "" : "\n");
  }

 private:
  static constexpr const char* kErase = "\r\x1b[K";

  const bool on_terminal_ = isatty(STDERR_FILENO) == 1;
  std::chrono::steady_clock::time_point next_;
};

}  // namespace

absl::StatusOr<v1::SaveCacheResponse> SaveAndWait(const Client& client,
                                                  std::chrono::milliseconds patience,
                                                  const std::stop_token& stop) {
  using std::chrono::milliseconds;
  using std::chrono::steady_clock;
  v1::SaveCacheRequest request;
  const auto ask = [&] { return client.SaveCache(request, {.stop = stop}); };
  MLA_ASSIGN_OR_RETURN(v1::SaveCacheResponse save, WhenThereIsRoom(stop, ask));
  request.set_save(save.save());
  ProgressLine line;
  steady_clock::time_point answered = steady_clock::now();
  for (milliseconds pause(5); !save.done(); pause = std::min(2 * pause, milliseconds(100))) {
    line.Show(save);
    Pause(pause, stop);
    const absl::StatusOr<v1::SaveCacheResponse> reply = ask();
    if (reply.ok()) save = *reply;
    if (reply.ok() || FoundNoRoom(reply)) {
      answered = steady_clock::now();
    } else if (KindOf(reply.status()) != FailureKind::kUnreachable ||
               steady_clock::now() - answered > patience) {
      return reply.status();
    }
  }
  return save;
}

}  // namespace mla::cli
