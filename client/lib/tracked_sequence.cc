// Why a retry is safe. Rows are only ever written at or past a layer's recorded length, and every
// attempt has a higher revision than the last. So a duplicate that comes late is either fenced by a
// write that we have had confirmed since, or touches only rows that are not recorded.
#include "mla/tracked_sequence.h"

#include <algorithm>
#include <chrono>
#include <random>

#include "absl/strings/str_cat.h"
#include "decoder_core.h"
#include "failures.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/format.h"

namespace mla {
namespace {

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

TrackedSequence::TrackedSequence(std::shared_ptr<DecoderCore> core, const std::string& name)
    : core_(std::move(core)) {
  record_.name = name;
  record_.id = name + "-";
  std::random_device random;
  for (int i = 0; i < 4; ++i) absl::StrAppend(&record_.id, absl::Hex(random(), absl::kZeroPad8));
  record_.lengths.resize(core_->layers);
  record_.unfinished.resize(core_->layers);
  record_.revision =
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

TrackedSequence& TrackedSequence::operator=(TrackedSequence&& other) noexcept {
  TrackedSequence leaving(std::move(other));
  std::swap(core_, leaving.core_);
  std::swap(record_, leaving.record_);
  return *this;
}

TrackedSequence::~TrackedSequence() {
  if (core_) core_->ReleaseSoon(id());
}

absl::Status TrackedSequence::CheckOpen() const {
  return core_ ? absl::OkStatus()
               : absl::FailedPreconditionError("the sequence was released or moved from");
}

absl::StatusOr<size_t> TrackedSequence::CountRows(uint32_t layer, const TensorRef& rows) const {
  MLA_RETURN_IF_ERROR(CheckOpen());
  if (lost()) return SequencesLostError({id()});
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
    const size_t count = std::min(chunk_rows, prefill.rows - prefill.arrived);
    const auto write = [&](Carrier& carrier) {
      v1::WriteKvRequest request;
      request.set_sequence_id(id());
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

absl::Status TrackedSequence::Truncate(uint32_t length, const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckOpen());
  // Before the call, which may take effect though it fails.
  for (uint32_t& held : record_.lengths) held = std::min(held, length);
  std::ranges::fill(record_.unfinished, Unfinished());
  return core_->Run(std::array{this}, options, [&] {
    return core_->client.TruncateSequence(id(), std::ranges::max(lengths()), ++record_.revision,
                                          options);
  });
}

absl::Status TrackedSequence::Reserve(uint32_t tokens, const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckOpen());
  return core_->Run(std::array{this}, options,
                    [&] { return core_->client.ReservePages(id(), tokens, options); });
}

absl::StatusOr<TrackedSequence> TrackedSequence::Fork(std::optional<uint32_t> length,
                                                      const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckOpen());
  const auto [shortest, longest] = std::ranges::minmax(lengths());
  if (!length && shortest == longest) length = longest;  // It then shares no unrecorded row.
  MLA_RETURN_IF_ERROR(CheckRange("length", length.value_or(0), 0, shortest, "the shortest layer"));
  TrackedSequence child(core_, record_.name);  // If the fork fails, this releases what it may make.
  MLA_RETURN_IF_ERROR(core_->RunCreation(std::array{this}, options, [&] {
    return core_->client.ForkSequence(id(), child.id(), length, options);
  }));
  child.record_.lengths = length ? std::vector(core_->layers, *length) : lengths();
  return child;
}

absl::Status TrackedSequence::Release(const CallOptions& options) {
  const std::shared_ptr<DecoderCore> core = std::move(core_);
  if (!core) return absl::OkStatus();
  absl::Status outcome =
      core->Run({}, options, [&] { return core->client.ReleaseSequence(id(), options); });
  if (!outcome.ok()) core->ReleaseSoon(id());
  return outcome;
}

}  // namespace mla
