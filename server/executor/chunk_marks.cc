#include "server/executor/chunk_marks.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace mla {

absl::Status ChunkMarks::Create(Device& device) {
  for (std::unique_ptr<Event>& event : events) {
    MLA_ASSIGN_OR_RETURN(event, device.CreateEvent());
  }
  return absl::OkStatus();
}

absl::Status ChunkMarks::ReadToComputed(const ChunkMarks& previous) {
  seconds = {};
  if (follows_another) {
    MLA_ASSIGN_OR_RETURN(const double later, events[kStarted]->SecondsSince(previous[kStarted]));
    seconds[kStarted] = previous.seconds[kStarted] + later;
  }
  for (const Mark mark : {kCopiedIn, kPrepared, kComputed}) {
    if (mark == kPrepared && !is_prepared) continue;
    MLA_ASSIGN_OR_RETURN(const double later, events[mark]->SecondsSince(*events[kStarted]));
    seconds[mark] = seconds[kStarted] + later;
  }
  return absl::OkStatus();
}

absl::Status StageClock::AddTimes(const ChunkMarks& marks, StepTimes& times) {
  using enum ChunkMarks::Mark;
  const auto& at = marks.seconds;
  MLA_ASSIGN_OR_RETURN(const double copying, marks[kCopiedOut].SecondsSince(marks[kComputed]));
  const double end = at[kComputed] + copying;
  if (!marks.follows_another) *this = {};
  const double ready = std::max(at[kCopiedIn], at[kPrepared]);
  // On a busy device, the row kernels may have waited for earlier work.
  times.copy_in_seconds += (marks.follows_another ? at[kCopiedIn] : ready) - at[kStarted];
  // A piece may pass the one before.
  times.kernel_seconds += std::max(0.0, at[kComputed] - std::max(ready, kernels_free_));
  times.copy_out_seconds += std::max(0.0, end - std::max(at[kComputed], copies_out_free_));
  kernels_free_ = std::max(kernels_free_, marks.copies_out_apart ? at[kComputed] : end);
  copies_out_free_ = std::max(copies_out_free_, end);
  return absl::OkStatus();
}

}  // namespace mla
