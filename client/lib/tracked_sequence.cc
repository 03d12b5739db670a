// Why a retry is safe. Rows are only ever written at or past a layer's recorded length, and every
// attempt has a higher revision than the last. So a duplicate that comes late is either fenced by a
// write that we have had confirmed since, or touches only rows that are not recorded.
#include "mla/tracked_sequence.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/str_cat.h"
#include "decoder_core.h"
#include "failures.h"
#include "forks.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/format.h"
#include "random_bits.h"

namespace mla {
namespace {

// A new owner's revisions start this far above the last that the server had accepted, so that they
// also outrank those of the old owner's calls that are still on their way.
constexpr uint64_t kTakeoverRevisions = uint64_t{1} << 32;

struct RowSize {
  size_t data_bytes = 0;  // 0 for a dtype that rows cannot have.
  size_t scale_bytes = 0;
};

RowSize RowSizeOf(v1::DType dtype) {
  switch (dtype) {
    case v1::DTYPE_BF16:
    case v1::DTYPE_F16:
      return {kRowValues * sizeof(uint16_t)};
    case v1::DTYPE_F32:
      return {kRowValues * sizeof(float)};
    case v1::DTYPE_FP8_E4M3:
    case v1::DTYPE_FP8_E4M3_FNUZ:
      return {kRowValues, sizeof(float)};
    case v1::DTYPE_MXFP4:
      return {kRowValues / 2, kMxGroups};
    case v1::DTYPE_FLASHMLA_FP8:
      return {kLatentValues + 4 * sizeof(float) + (kRowValues - kLatentValues) * sizeof(uint16_t)};
    default:
      return {};
  }
}

bool HasOneScale(const TensorRef& rows) {
  return RowSizeOf(rows.dtype).scale_bytes == sizeof(float) && rows.scales.size() == sizeof(float);
}

TensorRef SomeRows(const TensorRef& rows, size_t first, size_t count) {
  const auto [data_bytes, scale_bytes] = RowSizeOf(rows.dtype);
  return {rows.dtype, rows.data.subspan(first * data_bytes, count * data_bytes),
          HasOneScale(rows) ? rows.scales
                            : rows.scales.subspan(first * scale_bytes, count * scale_bytes)};
}

}  // namespace

std::string TrackedSequence::NewId(const std::string& name) {
  return absl::StrCat(name, "-", absl::Hex(RandomBits(), absl::kZeroPad16),
                      absl::Hex(RandomBits(), absl::kZeroPad16));
}

TrackedSequence::TrackedSequence(std::shared_ptr<DecoderCore> core, const std::string& name,
                                 const std::string& id)
    : core_(std::move(core)), claim_(new SequenceClaim{.id = id, .owner = RandomBits()}) {
  record_.name = name;
  record_.id = id;
  record_.lengths.resize(core_->layers);
  record_.unfinished.resize(core_->layers);
  record_.revision =
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

TrackedSequence& TrackedSequence::operator=(TrackedSequence&& other) noexcept {
  TrackedSequence leaving(std::move(other));
  std::swap(core_, leaving.core_);
  std::swap(claim_, leaving.claim_);
  std::swap(record_, leaving.record_);
  return *this;
}

TrackedSequence::~TrackedSequence() {
  if (!core_ || InForkedChild()) return;
  core_->holdings.Remove(claim_);
  if (taken_over()) return;
  core_->releases.Add({id(), owner(), record_.revision});
  core_->releases.SendDue(DecoderCore::Clock::now());
}

bool TrackedSequence::lost() const { return claim_ && claim_->fate != SequenceClaim::Fate::kHeld; }

bool TrackedSequence::taken_over() const {
  return claim_ && claim_->fate == SequenceClaim::Fate::kTakenOver;
}

uint64_t TrackedSequence::owner() const { return claim_->owner; }

absl::Status TrackedSequence::TakeOver(const CallOptions& options) {
  const Client& client = core_->client;
  const auto run = [&](const DecoderCore::Attempt& attempt) {
    const absl::Status outcome = core_->Run({}, options, attempt);
    if (absl::IsAborted(outcome)) return SequencesLostError({id()}, /*taken_over=*/true);
    return absl::IsNotFound(outcome) ? SequencesLostError({id()}, /*taken_over=*/false) : outcome;
  };
  absl::StatusOr<v1::GetSequenceResponse> held;
  const auto look = [&] { return (held = client.GetSequence(id(), options)).status(); };
  MLA_RETURN_IF_ERROR(run(look));
  if (client.Supports(v1::FEATURE_OWNERS)) {
    v1::AttachSequenceRequest request;
    request.set_sequence_id(id());
    request.set_owner(owner());
    request.set_previous_owner(held->owner());
    MLA_RETURN_IF_ERROR(run([&] { return client.AttachSequence(request, options).status(); }));
  }
  // This cuts nothing. Its revision fences the writes of a caller that sends no owner.
  record_.revision = std::max(record_.revision, held->revision() + kTakeoverRevisions);
  MLA_RETURN_IF_ERROR(
      run([&] { return SendTruncate(client.limits().max_sequence_tokens(), options); }));
  MLA_RETURN_IF_ERROR(run(look));
  if (held->lengths_size() != std::ssize(record_.lengths)) {
    return absl::FailedPreconditionError("the server's layers have changed: open another Decoder");
  }
  std::ranges::copy(held->lengths(), record_.lengths.begin());
  core_->holdings.Add(claim_);
  return absl::OkStatus();
}

absl::Status TrackedSequence::CheckOpen() const {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  return core_ ? absl::OkStatus()
               : absl::FailedPreconditionError("the sequence was released or moved from");
}

absl::StatusOr<size_t> TrackedSequence::CountRows(uint32_t layer, const TensorRef& rows) const {
  MLA_RETURN_IF_ERROR(CheckOpen());
  if (lost()) return SequencesLostError({id()}, taken_over());
  MLA_RETURN_IF_ERROR(CheckRange("layer", layer, 0, core_->layers - 1, "the server's layers"));
  const auto [data_bytes, scale_bytes] = RowSizeOf(rows.dtype);
  if (data_bytes == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("rows.dtype is ", rows.dtype, ", which is not a type of rows"));
  }
  if (rows.data.size() % data_bytes != 0) {
    return absl::InvalidArgumentError(absl::StrCat("rows.data has ", rows.data.size(),
                                                   " bytes, expected a multiple of ", data_bytes));
  }
  const size_t count = rows.data.size() / data_bytes;
  if (rows.scales.size() != count * scale_bytes && !HasOneScale(rows)) {
    return absl::InvalidArgumentError(absl::StrCat("rows.scales has ", rows.scales.size(),
                                                   " bytes, expected ", count * scale_bytes));
  }
  MLA_RETURN_IF_ERROR(CheckRange("the length after the prefill", lengths()[layer] + count, 0,
                                 core_->client.limits().max_sequence_tokens(),
                                 "max_sequence_tokens"));
  return count;
}

absl::Status TrackedSequence::Prefill(uint32_t layer, const TensorRef& rows,
                                      const CallOptions& options) {
  MLA_ASSIGN_OR_RETURN(const size_t count, CountRows(layer, rows));
  record_.unfinished[layer] = {.rows = count};
  return SendChunks(layer, rows, options);
}

absl::Status TrackedSequence::ResumePrefill(uint32_t layer, const TensorRef& rows,
                                            const CallOptions& options) {
  MLA_ASSIGN_OR_RETURN(const size_t count, CountRows(layer, rows));
  if (count != record_.unfinished[layer].rows) {
    return absl::FailedPreconditionError(
        absl::StrCat("layer ", layer, " has no unfinished prefill of ", count, " rows"));
  }
  return SendChunks(layer, rows, options);
}

absl::Status TrackedSequence::SendChunks(uint32_t layer, const TensorRef& rows,
                                         const CallOptions& options) {
  // Half of the server's limit leaves ample room for the scales and the other fields.
  const size_t chunk_bytes =
      std::min(core_->options.chunk_bytes, core_->client.limits().max_message_bytes() / 2);
  const size_t chunk_rows = std::max<size_t>(1, chunk_bytes / RowSizeOf(rows.dtype).data_bytes);
  Unfinished& prefill = record_.unfinished[layer];
  while (prefill.arrived < prefill.rows) {
    core_->holdings.RenewIfDue(options.stop);
    const size_t count = std::min(chunk_rows, prefill.rows - prefill.arrived);
    const auto write = [&](Carrier& carrier) {
      v1::WriteKvRequest request;
      request.set_sequence_id(id());
      request.set_owner(owner());
      request.set_layer(layer);
      request.set_position(lengths()[layer] + prefill.arrived);
      request.set_revision(++record_.revision);
      return carrier.Write(std::move(request), SomeRows(rows, prefill.arrived, count), options);
    };
    MLA_RETURN_IF_ERROR(
        core_->Run(std::array{this}, options, [&] { return core_->WithCarrier(write); }));
    prefill.arrived += count;
  }
  record_.lengths[layer] += std::exchange(prefill, {}).rows;
  return absl::OkStatus();
}

absl::Status TrackedSequence::SendTruncate(uint32_t length, const CallOptions& options) {
  v1::TruncateSequenceRequest request;
  request.set_sequence_id(id());
  request.set_owner(owner());
  request.set_length(length);
  request.set_revision(++record_.revision);
  return core_->client.TruncateSequence(request, options);
}

absl::Status TrackedSequence::Truncate(uint32_t length, const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckOpen());
  // Before the call, which may take effect though it fails.
  for (uint32_t& held : record_.lengths) held = std::min(held, length);
  std::ranges::fill(record_.unfinished, Unfinished());
  return core_->Run(std::array{this}, options,
                    [&] { return SendTruncate(std::ranges::max(lengths()), options); });
}

absl::Status TrackedSequence::Reserve(uint32_t tokens, const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckOpen());
  v1::ReservePagesRequest request;
  request.set_sequence_id(id());
  request.set_owner(owner());
  request.set_tokens(tokens);
  return core_->Run(std::array{this}, options,
                    [&] { return core_->client.ReservePages(request, options); });
}

absl::StatusOr<TrackedSequence> TrackedSequence::Fork(std::optional<uint32_t> length,
                                                      const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckOpen());
  const auto [shortest, longest] = std::ranges::minmax(lengths());
  if (!length && shortest == longest) length = longest;  // It then shares no unrecorded row.
  MLA_RETURN_IF_ERROR(CheckRange("length", length.value_or(0), 0, shortest, "the shortest layer"));
  // If the fork fails, its destructor releases what the server may have made.
  TrackedSequence child(core_, record_.name, NewId(record_.name));
  v1::ForkSequenceRequest request;
  request.set_parent_id(id());
  request.set_parent_owner(owner());
  request.set_sequence_id(child.id());
  request.set_owner(child.owner());
  if (length) request.set_length(*length);
  MLA_RETURN_IF_ERROR(core_->RunCreation(child, std::array{this}, options, [&] {
    return core_->client.ForkSequence(request, options);
  }));
  child.record_.lengths = length ? std::vector(core_->layers, *length) : lengths();
  return child;
}

absl::Status TrackedSequence::Release(const CallOptions& options) {
  const std::shared_ptr<DecoderCore> core = core_;
  Detach();
  MLA_RETURN_IF_ERROR(CheckNotForked());
  if (!core || taken_over()) return absl::OkStatus();
  const OwedReleases::Release release = {id(), owner(), record_.revision};
  absl::Status outcome =
      core->Run({}, options, [&] { return core->releases.Send(release, options); });
  if (!outcome.ok()) {
    core->releases.Add(release);
    core->releases.SendDue(DecoderCore::Clock::now());
  }
  return outcome;
}

void TrackedSequence::Detach() {
  if (core_ && !InForkedChild()) core_->holdings.Remove(claim_);
  core_.reset();
}

}  // namespace mla
