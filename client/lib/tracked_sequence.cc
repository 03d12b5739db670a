// Why a retry is safe. Rows are only ever written at or past a layer's recorded length, and every
// change has a higher revision than the last, which its retries repeat. So a duplicate that comes
// late is fenced by a change that we have had confirmed since, or writes the same rows again, or
// touches only rows that are not recorded.
#include "mla/tracked_sequence.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "chain.h"
#include "decoder_core.h"
#include "failures.h"
#include "forks.h"
#include "kernels/base/status_macros.h"
#include "random_bits.h"
#include "vectors.h"

namespace mla {
namespace {

// A new owner's revisions start this far above the last that the server had accepted, so that they
// also outrank those of the old owner's calls that are still on their way.
constexpr uint64_t kTakeoverRevisions = uint64_t{1} << 32;

}  // namespace

void TrackedSequence::Record::Cut(uint32_t layer, uint32_t length) {
  const uint32_t dropped = lengths[layer] - std::min(lengths[layer], length);
  lengths[layer] -= dropped;
  unfinished[layer] = {};
  std::vector<int32_t>& tree = trees[layer];
  tree.resize(tree.size() - std::min<size_t>(tree.size(), dropped));
  if (IsChain(tree)) tree.clear();
}

// Only if there may be any, since a new reader waits until its layer has been given the new epoch.
void TrackedSequence::Record::EndReaders() {
  if (std::exchange(may_have_readers, false)) ++epoch;
}

std::string TrackedSequence::NewId(const std::string& name) {
  return absl::StrCat(name, "-", absl::Hex(RandomBits(), absl::kZeroPad16),
                      absl::Hex(RandomBits(), absl::kZeroPad16));
}

TrackedSequence::TrackedSequence(std::shared_ptr<DecoderCore> core, const std::string& name,
                                 const std::string& id, uint64_t owner)
    : core_(std::move(core)),
      claim_(new SequenceClaim{.id = id, .owner = owner != 0 ? owner : RandomBits()}) {
  record_.name = name;
  record_.id = id;
  record_.lengths.resize(core_->layers);
  record_.unfinished.resize(core_->layers);
  record_.trees.resize(core_->layers);
  record_.revision =
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

absl::StatusOr<std::string> TrackedSequence::Share() const {
  MLA_RETURN_IF_ERROR(CheckOpen());
  if (lost()) return SequencesLostError({DecoderCore::LossOf(*this)});
  MLA_RETURN_IF_ERROR(DecoderCore::CheckNotReader(*this));
  for (uint32_t layer = 0; layer < core_->layers; ++layer) {
    MLA_RETURN_IF_ERROR(DecoderCore::CheckNoTree(*this, layer));
  }
  record_.may_have_readers = true;
  // With the owner, a takeover ends the readers too: the next writer counts other rollbacks.
  return absl::StrCat(owner(), " ", record_.epoch, " ", absl::StrJoin(lengths(), ","), " ", id());
}

absl::StatusOr<TrackedSequence> TrackedSequence::ReaderOf(std::shared_ptr<DecoderCore> core,
                                                          const std::string& share) {
  absl::Status malformed = absl::InvalidArgumentError(
      absl::StrCat("share is not from the Share() of a sequence with ", core->layers, " layers"));
  const std::vector<std::string> fields = absl::StrSplit(share, absl::MaxSplits(' ', 3));
  uint64_t owner = 0;
  if (fields.size() != 4 || !absl::SimpleAtoi(fields[0], &owner)) return malformed;
  TrackedSequence reader(std::move(core), "", fields[3], owner);
  Record& record = reader.record_;
  record.is_reader = true;
  const std::vector<std::string> lengths = absl::StrSplit(fields[2], ',');
  if (!absl::SimpleAtoi(fields[1], &record.epoch) || lengths.size() != record.lengths.size()) {
    return malformed;
  }
  for (size_t layer = 0; layer < lengths.size(); ++layer) {
    if (!absl::SimpleAtoi(lengths[layer], &record.lengths[layer])) return malformed;
  }
  return reader;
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
  if (!is_ours_to_release()) return;
  core_->releases.Add(DecoderCore::ReleaseOf(*this));
  core_->releases.SendDue(DecoderCore::Clock::now());
}

bool TrackedSequence::lost() const {
  return claim_ && (claim_->fate != SequenceClaim::Fate::kHeld || record_.good_lengths);
}

bool TrackedSequence::taken_over() const {
  return claim_ && claim_->fate == SequenceClaim::Fate::kTakenOver;
}

uint64_t TrackedSequence::owner() const { return claim_->owner; }

absl::Status TrackedSequence::TakeOver(const CallOptions& options) {
  const Client& client = core_->client;
  const auto run = [&](const DecoderCore::Attempt& attempt) {
    const absl::Status outcome = core_->Run({}, options, attempt);
    if (absl::IsAborted(outcome)) return SequencesLostError({{.id = id(), .taken_over = true}});
    return absl::IsNotFound(outcome) ? SequencesLostError({{.id = id()}}) : outcome;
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
  record_.epoch = held->epoch() + 1;
  v1::TruncateSequenceRequest fence;
  DecoderCore::Stamp(fence, *this);
  fence.set_length(client.limits().max_sequence_tokens());
  MLA_RETURN_IF_ERROR(run([&] { return client.TruncateSequence(fence, options); }));
  record_.acknowledged = record_.revision;
  MLA_RETURN_IF_ERROR(run(look));
  if (held->lengths_size() != std::ssize(record_.lengths)) {
    return absl::FailedPreconditionError("the server's layers have changed: open another Decoder");
  }
  std::ranges::copy(held->lengths(), record_.lengths.begin());
  record_.epoch = held->epoch();
  record_.needs_release = true;
  core_->holdings.Add(claim_);
  return absl::OkStatus();
}

absl::Status TrackedSequence::CheckOpen() const {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  if (core_) return absl::OkStatus();
  return absl::FailedPreconditionError(
      is_reader() ? "the reader was released, or its step failed: open another"
                  : "the sequence was released or moved from");
}

absl::StatusOr<size_t> TrackedSequence::CountRows(uint32_t layer, const IndexedRows& rows) const {
  MLA_RETURN_IF_ERROR(CheckOpen());
  if (lost()) return SequencesLostError({DecoderCore::LossOf(*this)});
  MLA_RETURN_IF_ERROR(DecoderCore::CheckNotReader(*this));
  MLA_RETURN_IF_ERROR(core_->CheckLayer(layer));
  MLA_RETURN_IF_ERROR(DecoderCore::CheckNoTree(*this, layer));
  MLA_ASSIGN_OR_RETURN(const size_t count, CountVectors(core_->shape, "rows", rows.rows));
  MLA_RETURN_IF_ERROR(core_->CheckIndexKeys("index_keys", rows.index_keys, {&layer, 1}, count));
  MLA_RETURN_IF_ERROR(core_->CheckRoom(*this, layer, count));
  return count;
}

absl::Status TrackedSequence::Prefill(uint32_t layer, const TensorRef& rows,
                                      const CallOptions& options) {
  return Prefill(layer, IndexedRows(rows, {}), options);
}

absl::Status TrackedSequence::Prefill(uint32_t layer, const IndexedRows& rows,
                                      const CallOptions& options) {
  MLA_ASSIGN_OR_RETURN(const size_t count, CountRows(layer, rows));
  record_.unfinished[layer] = {.rows = count};
  return SendChunks(layer, rows, options);
}

absl::Status TrackedSequence::ResumePrefill(uint32_t layer, const TensorRef& rows,
                                            const CallOptions& options) {
  return ResumePrefill(layer, IndexedRows(rows, {}), options);
}

absl::Status TrackedSequence::ResumePrefill(uint32_t layer, const IndexedRows& rows,
                                            const CallOptions& options) {
  MLA_ASSIGN_OR_RETURN(const size_t count, CountRows(layer, rows));
  if (count != record_.unfinished[layer].rows) {
    return absl::FailedPreconditionError(
        absl::StrCat("layer ", layer, " has no unfinished prefill of ", count, " rows"));
  }
  return SendChunks(layer, rows, options);
}

absl::Status TrackedSequence::SendChunks(uint32_t layer, const IndexedRows& rows,
                                         const CallOptions& options) {
  Unfinished& prefill = record_.unfinished[layer];
  while (prefill.arrived < prefill.rows) {
    const size_t count = std::min(core_->ChunkRows(rows.rows.dtype, rows.index_keys.dtype),
                                  prefill.rows - prefill.arrived);
    const IndexedRows chunk(SomeVectors(core_->shape, rows.rows, prefill.arrived, count),
                            SomeIndexVectors(rows.index_keys, prefill.arrived, count));
    record_.EndReaders();
    const uint64_t rewinds = record_.rewinds;
    if (absl::Status outcome =
            core_->WriteRows(*this, layer, lengths()[layer] + prefill.arrived, chunk, options);
        !outcome.ok()) {
      DecoderCore::DisownRows(std::array{this});
      return outcome;
    }
    if (record_.rewinds == rewinds) prefill.arrived += count;
  }
  record_.lengths[layer] += std::exchange(prefill, {}).rows;
  return absl::OkStatus();
}

absl::Status TrackedSequence::Truncate(uint32_t length, const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckOpen());
  return Decoder(core_).Truncate({{this, {length}}}, options);
}

absl::Status TrackedSequence::Reserve(uint32_t tokens, const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckOpen());
  MLA_RETURN_IF_ERROR(DecoderCore::CheckNotReader(*this));
  MLA_RETURN_IF_ERROR(core_->Run(std::array{this}, options,
                                 [&] { return core_->SendReservation(*this, tokens, options); }));
  record_.reserved_tokens = tokens;
  return absl::OkStatus();
}

absl::StatusOr<TrackedSequence> TrackedSequence::Fork(std::optional<uint32_t> length,
                                                      const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckOpen());
  MLA_ASSIGN_OR_RETURN(auto forks, Decoder(core_).Fork({{this, length}}, options));
  return std::move(forks[0]);
}

absl::Status TrackedSequence::Release(const CallOptions& options) {
  return core_ ? Decoder(core_).Release({this}, options) : CheckNotForked();
}

void TrackedSequence::Detach() {
  if (core_ && !InForkedChild()) core_->holdings.Remove(claim_);
  core_.reset();
}

}  // namespace mla
