#include "server/executor/launcher.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "kernels/base/status_macros.h"

namespace mla {
namespace {

using enum ChunkMarks::Mark;

// A copy below this takes a copy stream longer to start than to run.
constexpr size_t kShortCopyBytes = 256 << 10;

// Lists the copies that move bytes [begin, limit) of a device buffer: the direct ranges, and
// through `staging` all that lies between them.
template <typename Byte>
void ListCopies(uint8_t* device, Byte* staging, size_t begin, size_t limit,
                const std::vector<DirectRange<Byte>>& direct, std::vector<PinnedCopy>& copies) {
  copies.clear();
  size_t end = begin;
  const auto add = [&](Byte* host, size_t count) {
    if (count == 0) return;
    if constexpr (std::is_const_v<Byte>) {
      copies.push_back({device + end, host, count});
    } else {
      copies.push_back({host, device + end, count});
    }
    end += count;
  };
  for (const DirectRange<Byte>& range : direct) {
    add(staging + end, range.offset - end);
    add(range.host, range.bytes);
  }
  add(staging + end, limit - end);
}

}  // namespace

absl::Status Launcher::Allocate() {
  MLA_ASSIGN_OR_RETURN(ordering_, device_.CreateUntimedEvent());
  return absl::OkStatus();
}

absl::Status Launcher::Prefetch(PinnedCopy copy, const ChunkMarks& marks) {
  MLA_RETURN_IF_ERROR(marks[kStarted].Record(copy_streams_->in));
  MLA_RETURN_IF_ERROR(device_.CopyPinned(copy_streams_->in, Direction::kToDevice, {&copy, 1}));
  return marks[kCopiedIn].Record(copy_streams_->in);
}

absl::Status Launcher::BeginStep(bool waits) {
  if (!std::exchange(took_turns_, false) || !waits) return absl::OkStatus();
  for (const Stream stream : *attention_streams_) {
    MLA_RETURN_IF_ERROR(Order(stream, device_.stream()));
  }
  return absl::OkStatus();
}

absl::Status Launcher::Launch(const Step& step, Flight& flight) {
  MLA_RETURN_IF_ERROR(Prepare(flight));
  return Finish(step, flight);
}

absl::Status Launcher::Order(Stream first, Stream then) {
  MLA_RETURN_IF_ERROR(ordering_->Record(first));
  return ordering_->Precede(then);
}

// Queues the copies in and the row kernels, and makes the chunk's attention stream wait for them.
absl::Status Launcher::Prepare(Flight& flight) {
  const Chunk& chunk = flight.chunk;
  ChunkMarks& marks = flight.marks;
  const bool prefetched = chunk.prefetched_bytes > 0;
  const bool apart = copy_streams_ && marks.follows_another;
  const Stream own = device_.stream();
  const Stream in = apart ? copy_streams_->in : own;

  ListCopies<const uint8_t>(flight.device_input, flight.input, chunk.prefetched_bytes,
                            chunk.input_bytes, chunk.direct_inputs, copies_);
  // Where steps overlap the bus is seldom idle, so a few short copies leave its queue.
  const auto is_short = [](const PinnedCopy& copy) { return copy.bytes < kShortCopyBytes; };
  size_t short_bytes = 0;
  for (const PinnedCopy& copy : copies_) short_bytes += is_short(copy) ? copy.bytes : 0;
  const bool diverts = chunk.overlaps && short_bytes < kShortCopyBytes;
  const auto on_own = std::ranges::partition(
      copies_, [&](const PinnedCopy& copy) { return apart && !(diverts && is_short(copy)); });
  const std::span<const PinnedCopy> far(copies_.begin(), on_own.begin());
  if (!prefetched) MLA_RETURN_IF_ERROR(marks[kStarted].Record(in));
  if (!far.empty()) MLA_RETURN_IF_ERROR(device_.CopyPinned(in, Direction::kToDevice, far));
  if (!on_own.empty()) MLA_RETURN_IF_ERROR(device_.CopyPinned(own, Direction::kToDevice, on_own));
  if (!prefetched || !far.empty()) MLA_RETURN_IF_ERROR(marks[kCopiedIn].Record(in));

  const bool rows_wait = std::ranges::any_of(far, [&](const PinnedCopy& copy) {
    return copy.to < flight.device_input + chunk.row_input_end;
  });
  if (rows_wait) MLA_RETURN_IF_ERROR(marks[kCopiedIn].Precede(own));
  MLA_RETURN_IF_ERROR(
      pools_.LaunchRowKernels({chunk, flight.device_input, flight.device_output, own}));

  // No later piece of the step has row kernels.
  const bool starts_turns = chunk.turn && !std::exchange(took_turns_, true);
  marks.is_prepared = prefetched || starts_turns || (chunk.turn && !on_own.empty());
  if (marks.is_prepared) MLA_RETURN_IF_ERROR(marks[kPrepared].Record(own));
  if (marks.is_prepared && chunk.turn) {
    for (const Stream stream : *attention_streams_) {
      MLA_RETURN_IF_ERROR(marks[kPrepared].Precede(stream));
    }
  }
  const bool attention_waits = (apart || prefetched) && !rows_wait;
  return attention_waits ? marks[kCopiedIn].Precede(AttentionStream(chunk)) : absl::OkStatus();
}

// Queues the attention and the copies out.
absl::Status Launcher::Finish(const Step& step, const Flight& flight) {
  const Chunk& chunk = flight.chunk;
  const ChunkMarks& marks = flight.marks;
  const Stream kernels = AttentionStream(chunk);
  const Stream out = marks.copies_out_apart ? copy_streams_->out : kernels;
  MLA_RETURN_IF_ERROR(
      pools_.LaunchAttention(step, {chunk, flight.device_input, flight.device_output, kernels}));
  // A timed event would start the copies 4 us later on an H100.
  if (marks.copies_out_apart) MLA_RETURN_IF_ERROR(Order(kernels, out));
  MLA_RETURN_IF_ERROR(marks[kComputed].Record(kernels));
  ListCopies(flight.device_output, flight.output, 0, chunk.output_bytes, chunk.direct_outputs,
             copies_);
  MLA_RETURN_IF_ERROR(device_.CopyPinned(out, Direction::kToHost, copies_));
  return marks[kCopiedOut].Record(out);
}

}  // namespace mla
