// The calls on whole sequences. A batch call's items are the requests of the single call.
#include <string>

#include "absl/strings/str_cat.h"
#include "server/service/checks.h"

namespace mla {
namespace {

constexpr int64_t kSummaryBytes = 768;  // The most that a listed sequence takes, parsed and not.

template <typename Message>
absl::StatusOr<int64_t> ValidateId(const Message& request) {
  MLA_RETURN_IF_ERROR(CheckId("sequence_id", request.sequence_id()));
  return 0;
}

// `how` is null if a sequence may be in several items.
template <typename Message>
absl::StatusOr<int64_t> ValidateEach(const Message& request, const Conversion& call,
                                     const char* how) {
  MLA_RETURN_IF_ERROR(
      CheckItems(request, [&](const auto& item) { return Validate(item, call).status(); }));
  if (how != nullptr) MLA_RETURN_IF_ERROR(CheckNamedOnce(request, how));
  return 0;
}

CreateOp ItemFor(const v1::CreateSequenceRequest& request) {
  return {request.sequence_id(), Owner{request.owner()}, PageKeysIn(request.page_keys())};
}

void ReportLengths(CreateOp& op, v1::CreateSequenceResponse& response) {
  op.on_state = [&response](const SequenceState& state) {
    response.mutable_lengths()->Add(state.lengths.begin(), state.lengths.end());
  };
}

FetchOp ItemFor(const v1::FetchItem& item) { return {item.sequence_id(), Owner{item.owner()}}; }

ForkOp ItemFor(const v1::ForkSequenceRequest& request) {
  ForkOp op = {.parent_id = request.parent_id(),
               .id = request.sequence_id(),
               .owner = Owner{request.owner()},
               .parent_owner = Owner{request.parent_owner()}};
  if (request.has_length()) op.length = request.length();
  return op;
}

TruncateOp ItemFor(const v1::TruncateSequenceRequest& request) {
  return {request.sequence_id(),  request.length(), request.revision(),
          Owner{request.owner()}, request.epoch(),  SpanOf(request.layer_lengths())};
}

ReleaseOp ItemFor(const v1::ReleaseSequenceRequest& request) {
  return {request.sequence_id(), Owner{request.owner()}};
}

template <typename Message>
auto ItemsFor(const Message& request) {
  Batched<decltype(ItemFor(request.items(0)))> op;
  op.items.reserve(request.items_size());
  for (const auto& item : request.items()) op.items.push_back(ItemFor(item));
  return op;
}

int32_t PageSize(const v1::ListSequencesRequest& request) {
  return request.page_size() == 0 ? kMaxListedSequences : static_cast<int32_t>(request.page_size());
}

template <typename Response>
void Describe(const SequenceState& state, Response& response) {
  response.mutable_lengths()->Add(state.lengths.begin(), state.lengths.end());
  response.set_revision(state.revision);
  response.set_epoch(state.epoch);
}

}  // namespace

absl::StatusOr<int64_t> Validate(const v1::CreateSequenceRequest& request, const Conversion&) {
  MLA_RETURN_IF_ERROR(CheckPageKeys(request.page_keys()));
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::GetSequenceRequest& request, const Conversion&) {
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::AttachSequenceRequest& request, const Conversion&) {
  if (request.owner() == 0) return InvalidRequest("owner is 0, expected any other number");
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::RenewLeasesRequest& request, const Conversion&) {
  if (request.sequence_ids_size() > kMaxItems) {
    return InvalidRequest("sequence_ids has ", request.sequence_ids_size(),
                          " entries, expected at most ", kMaxItems, " (max_items)");
  }
  for (int i = 0; i < request.sequence_ids_size(); ++i) {
    MLA_RETURN_IF_ERROR(CheckId(absl::StrCat("sequence_ids[", i, "]"), request.sequence_ids(i)));
  }
  return 0;
}

absl::StatusOr<int64_t> Validate(const v1::ForkSequenceRequest& request, const Conversion&) {
  MLA_RETURN_IF_ERROR(CheckId("parent_id", request.parent_id()));
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::TruncateSequenceRequest& request,
                                 const Conversion& call) {
  if (const int lengths = request.layer_lengths_size(); lengths > 0) {
    if (lengths != call.layout.layers) {
      return InvalidRequest("layer_lengths has ", lengths, " entries, expected 0 or ",
                            call.layout.layers, " (layers)");
    }
    if (request.length() != 0) {
      return InvalidRequest("length is ", request.length(),
                            ", expected 0 when layer_lengths is set");
    }
  }
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::ReleaseSequenceRequest& request, const Conversion&) {
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::ReservePagesRequest& request, const Conversion&) {
  if (request.tokens() > kMaxSequenceTokens) {
    return InvalidRequest("tokens is ", request.tokens(), ", expected 0 to ", kMaxSequenceTokens,
                          " (max_sequence_tokens)");
  }
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::ListSequencesRequest& request, const Conversion&) {
  if (request.page_size() > kMaxListedSequences) {
    return InvalidRequest("page_size is ", request.page_size(), ", expected 0 to ",
                          kMaxListedSequences);
  }
  if (!request.page_token().empty())
    MLA_RETURN_IF_ERROR(CheckId("page_token", request.page_token()));
  if (!request.prefix().empty()) MLA_RETURN_IF_ERROR(CheckId("prefix", request.prefix()));
  return PageSize(request) * kSummaryBytes;
}

absl::StatusOr<int64_t> Validate(const v1::DrainRequest&, const Conversion&) { return 0; }

absl::StatusOr<int64_t> Validate(const v1::CreateSequencesRequest& request,
                                 const Conversion& call) {
  MLA_RETURN_IF_ERROR(ValidateEach(request, call, "made").status());
  size_t keys = 0;
  for (const auto& item : request.items()) keys += PageKeysIn(item.page_keys()).size();
  if (keys > kMaxPageKeys) {
    return InvalidRequest("the items have ", keys, " page_keys, expected at most ", kMaxPageKeys,
                          " (max_page_keys)");
  }
  return keys == 0 ? 0 : request.items_size() * (kSummaryBytes + 8 * call.layout.layers);
}

absl::StatusOr<int64_t> Validate(const v1::FetchSequencesRequest& request, const Conversion&) {
  MLA_RETURN_IF_ERROR(
      CheckItems(request, [](const auto& item) { return ValidateId(item).status(); }));
  return 0;
}

absl::StatusOr<int64_t> Validate(const v1::ForkSequencesRequest& request, const Conversion& call) {
  return ValidateEach(request, call, "made");
}

absl::StatusOr<int64_t> Validate(const v1::TruncateSequencesRequest& request,
                                 const Conversion& call) {
  return ValidateEach(request, call, "truncated");
}

absl::StatusOr<int64_t> Validate(const v1::ReleaseSequencesRequest& request,
                                 const Conversion& call) {
  return ValidateEach(request, call, nullptr);
}

Operation ToOperation(const v1::CreateSequenceRequest& request, const Conversion&,
                      v1::CreateSequenceResponse& response) {
  CreateOp op = ItemFor(request);
  ReportLengths(op, response);
  return op;
}

Operation ToOperation(const v1::GetSequenceRequest& request, const Conversion&,
                      v1::GetSequenceResponse& response) {
  const auto describe = [&response](const SequenceState& state) {
    Describe(state, response);
    response.set_owner(static_cast<uint64_t>(state.owner));
  };
  return GetOp{request.sequence_id(), describe};
}

Operation ToOperation(const v1::AttachSequenceRequest& request, const Conversion&,
                      v1::AttachSequenceResponse& response) {
  return AttachOp{request.sequence_id(), Owner{request.owner()}, Owner{request.previous_owner()},
                  [&response](const SequenceState& state) { Describe(state, response); }};
}

Operation ToOperation(const v1::ForkSequenceRequest& request, const Conversion&,
                      v1::ForkSequenceResponse&) {
  return ItemFor(request);
}

Operation ToOperation(const v1::TruncateSequenceRequest& request, const Conversion&,
                      v1::TruncateSequenceResponse&) {
  return ItemFor(request);
}

Operation ToOperation(const v1::ReleaseSequenceRequest& request, const Conversion&,
                      v1::ReleaseSequenceResponse&) {
  return ItemFor(request);
}

Operation ToOperation(const v1::ReservePagesRequest& request, const Conversion&,
                      v1::ReservePagesResponse&) {
  return ReserveOp{request.sequence_id(), request.tokens(), Owner{request.owner()}};
}

// The token is the last id of the page.
Operation ToOperation(const v1::ListSequencesRequest& request, const Conversion&,
                      v1::ListSequencesResponse& response) {
  const auto add = [&response](const SequenceSummary& sequence, bool more) {
    v1::SequenceSummary& summary = *response.add_sequences();
    summary.set_sequence_id(std::string(sequence.id));
    summary.set_length(sequence.length);
    summary.set_pages(sequence.pages);
    summary.set_own_pages(sequence.own_pages);
    summary.set_idle_seconds(Seconds(sequence.idle));
    if (more) response.set_next_page_token(summary.sequence_id());
  };
  return ListOp{request.prefix(), request.page_token(), PageSize(request), add};
}

Operation ToOperation(const v1::DrainRequest& request, const Conversion&,
                      v1::DrainResponse& response) {
  return DrainOp{!request.resume(), [&response](int32_t left) { response.set_sequences(left); }};
}

Operation ToOperation(const v1::CreateSequencesRequest& request, const Conversion&,
                      v1::CreateSequencesResponse& response) {
  Batched<CreateOp> op = ItemsFor(request);
  if (std::ranges::any_of(op.items, [](const CreateOp& item) { return !item.keys.empty(); })) {
    for (CreateOp& item : op.items) ReportLengths(item, *response.add_items());
  }
  return op;
}

Operation ToOperation(const v1::FetchSequencesRequest& request, const Conversion&,
                      v1::FetchSequencesResponse&) {
  return ItemsFor(request);
}

Operation ToOperation(const v1::ForkSequencesRequest& request, const Conversion&,
                      v1::ForkSequencesResponse&) {
  return ItemsFor(request);
}

Operation ToOperation(const v1::TruncateSequencesRequest& request, const Conversion&,
                      v1::TruncateSequencesResponse&) {
  return ItemsFor(request);
}

Operation ToOperation(const v1::ReleaseSequencesRequest& request, const Conversion&,
                      v1::ReleaseSequencesResponse& response) {
  Batched<ReleaseOp> op = ItemsFor(request);
  for (uint32_t i = 0; i < op.items.size(); ++i) {
    op.items[i].on_not_owner = [&response, i] { response.add_not_owned(i); };
  }
  return op;
}

}  // namespace mla
