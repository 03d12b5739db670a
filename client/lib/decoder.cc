#include "mla/decoder.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "decoder_core.h"
#include "failures.h"
#include "forks.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

constexpr int64_t kMaxNameBytes = 256 - 33;  // An id's limit, less what is added to the name.

// The server may hold more rows than are recorded, so it cannot make these checks for us. Takes the
// item's share off the front of `listed`.
absl::Status CheckRowsAreRecorded(const Decoder::Item& item, int64_t length,
                                  std::span<const int32_t>& listed) {
  for (const uint32_t visible : item.visible_rows) {
    MLA_RETURN_IF_ERROR(CheckRange("visible_rows", visible, 0, length, "the length"));
  }
  const size_t count = size_t{item.query_tokens} * item.listed_rows;
  if (count > listed.size()) {
    return absl::InvalidArgumentError(absl::StrCat("listed_rows needs ", count, " positions, and ",
                                                   listed.size(), " of the batch's are left"));
  }
  const int32_t highest = count == 0 ? -1 : std::ranges::max(listed.first(count));
  listed = listed.subspan(count);
  return CheckRange("listed_rows' highest position", highest, -1, length - 1, "the last row");
}

void AddItem(v1::DecodeRequest& request, const Decoder::Item& item, uint64_t owner,
             uint64_t revision) {
  const uint32_t length = item.sequence->lengths()[request.layer()];
  v1::DecodeItem& added = *request.add_items();
  added.set_sequence_id(item.sequence->id());
  added.set_owner(owner);
  added.set_query_tokens(item.query_tokens);
  added.set_listed_rows(item.listed_rows);
  added.mutable_visible_rows()->Add(item.visible_rows.begin(), item.visible_rows.end());
  if (item.new_rows > 0) {
    added.set_new_rows(item.new_rows);
    added.set_position(length);
    added.set_revision(revision);
  } else if (item.listed_rows == 0 && item.visible_rows.empty()) {
    // Left to itself the server would use its own length, whether that is longer or shorter.
    for (uint32_t later = item.query_tokens; later-- > 0;) {
      added.add_visible_rows(length - std::min(length, later));
    }
  }
}

}  // namespace

absl::StatusOr<Decoder> Decoder::Open(const Client& client, const DecoderOptions& options) {
  MLA_ASSIGN_OR_RETURN(const v1::GetInfoResponse info, client.GetInfo());
  if (info.layers() == 0) return absl::FailedPreconditionError("the server has no layers");
  const auto core = MakeForThisProcess<DecoderCore>(client, options, info);
  MLA_RETURN_IF_ERROR(core->WithCarrier([](Carrier& carrier) { return carrier.MakeRoom(0, {}); }));
  return Decoder(core);
}

absl::StatusOr<TrackedSequence> Decoder::Create(const std::string& name,
                                                const CallOptions& options) const {
  MLA_RETURN_IF_ERROR(
      CheckRange("the size of name", std::ssize(name), 0, kMaxNameBytes, "in bytes"));
  // If the call fails, its destructor releases what the server may have made.
  TrackedSequence sequence(core_, name, TrackedSequence::NewId(name));
  v1::CreateSequenceRequest request;
  request.set_sequence_id(sequence.id());
  request.set_owner(sequence.owner());
  MLA_RETURN_IF_ERROR(core_->RunCreation(
      sequence, {}, options, [&] { return core_->client.CreateSequence(request, options); }));
  return sequence;
}

absl::StatusOr<TrackedSequence> Decoder::Attach(const std::string& id,
                                                const CallOptions& options) const {
  // Its forks are named after it, if there is room.
  TrackedSequence sequence(core_, std::ssize(id) <= kMaxNameBytes ? id : "sequence", id);
  if (absl::Status outcome = sequence.TakeOver(options); !outcome.ok()) {
    sequence.Detach();
    return outcome;
  }
  return sequence;
}

absl::Status Decoder::RenewLeases(const CallOptions& options) const {
  return core_->Run({}, options, [&] {
    MLA_RETURN_IF_ERROR(core_->holdings.NoticeRestart(options));
    return core_->holdings.Renew(options);
  });
}

absl::StatusOr<v1::DecodeResponse> Decoder::Decode(const Batch& batch,
                                                   const CallOptions& options) const {
  const v1::Limits& limits = core_->client.limits();
  MLA_RETURN_IF_ERROR(
      CheckRange("layer", batch.layer, 0, core_->layers - 1, "the server's layers"));
  MLA_RETURN_IF_ERROR(CheckRange("heads", batch.heads, 1, limits.max_heads(), "max_heads"));
  MLA_RETURN_IF_ERROR(CheckRange("the number of items", std::ssize(batch.items), 1,
                                 limits.max_items(), "max_items"));
  std::span<const int32_t> listed = batch.listed_rows;
  const auto check = [&](const Item& item) {
    if (item.sequence == nullptr || item.sequence->core_ != core_) {
      return absl::InvalidArgumentError("sequence is null, released or of another Decoder");
    }
    MLA_RETURN_IF_ERROR(CheckRange("query_tokens", item.query_tokens, 1, limits.max_query_tokens(),
                                   "max_query_tokens"));
    return CheckRowsAreRecorded(
        item, int64_t{item.sequence->lengths()[batch.layer]} + item.new_rows, listed);
  };
  std::vector<TrackedSequence*> sequences;
  for (const Item& item : batch.items) {
    if (const absl::Status mistake = check(item); !mistake.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat("items[", sequences.size(), "].", mistake.message()));
    }
    sequences.push_back(item.sequence);
  }

  absl::StatusOr<v1::DecodeResponse> response;
  const auto decode = [&](Carrier& carrier) {
    v1::DecodeRequest request;
    request.set_layer(batch.layer);
    request.set_heads(batch.heads);
    request.set_softmax_scale(batch.softmax_scale);
    request.set_precision(batch.precision);
    request.set_output_dtype(batch.output_dtype);
    request.set_return_lse(batch.return_lse);
    request.set_return_times(batch.return_times);
    for (const Item& item : batch.items) {
      TrackedSequence::Record& record = item.sequence->record_;
      if (item.new_rows > 0) record.unfinished[batch.layer] = {};  // Its rows may be overwritten.
      AddItem(request, item, item.sequence->owner(), ++record.revision);
    }
    response = carrier.Decode(std::move(request), batch, options);
    return response.status();
  };
  MLA_RETURN_IF_ERROR(core_->Run(sequences, options, [&] { return core_->WithCarrier(decode); }));
  for (const Item& item : batch.items) item.sequence->record_.lengths[batch.layer] += item.new_rows;
  return response;
}

}  // namespace mla
