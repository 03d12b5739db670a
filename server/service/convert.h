// From wire messages to the engine's operations, without copying a tensor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "mla/v1/decode.pb.h"
#include "server/cache/cache_layout.h"
#include "server/engine/request.h"
#include "server/executor/backend.h"
#include "server/service/call_tensors.h"
#include "server/store/saver.h"

namespace mla {

// What a request is converted for, and with.
struct Conversion {
  const BackendOptions& layout;
  CallTensors& tensors;
};

// Checks all that does not depend on the cache's contents, and returns the bytes that ToOperation
// will allocate, for the reply and for converted inputs. Errors name the field, its value and the
// bound.
absl::StatusOr<int64_t> Validate(const v1::CreateSequenceRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::GetSequenceRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::AttachSequenceRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::RenewLeasesRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::ForkSequenceRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::TruncateSequenceRequest& request,
                                 const Conversion& call);
absl::StatusOr<int64_t> Validate(const v1::ReleaseSequenceRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::ReservePagesRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::ListSequencesRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::DrainRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::PublishPagesRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::FindPagesRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::KeyPagesRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::FetchSequencesRequest& request, const Conversion&);
absl::StatusOr<int64_t> Validate(const v1::ResumeSequencesRequest& request, const Conversion& call);
absl::StatusOr<int64_t> Validate(const v1::WriteKvRequest& request, const Conversion& call);
absl::StatusOr<int64_t> Validate(const v1::ReadKvRequest& request, const Conversion& call);
absl::StatusOr<int64_t> Validate(const v1::CreateSequencesRequest& request, const Conversion& call);
absl::StatusOr<int64_t> Validate(const v1::ForkSequencesRequest& request, const Conversion& call);
absl::StatusOr<int64_t> Validate(const v1::TruncateSequencesRequest& request,
                                 const Conversion& call);
absl::StatusOr<int64_t> Validate(const v1::ReleaseSequencesRequest& request,
                                 const Conversion& call);
absl::StatusOr<int64_t> Validate(const v1::WriteKvBatchRequest& request, const Conversion& call);
absl::StatusOr<int64_t> Validate(const v1::ReadKvBatchRequest& request, const Conversion& call);
absl::StatusOr<int64_t> Validate(const v1::KeepPathsRequest& request, const Conversion& call);
absl::StatusOr<int64_t> Validate(const v1::DecodeRequest& request, const Conversion& call);

// The operation for a valid request. It borrows from both messages and the call's tensors: once it
// has succeeded, `response` lacks only their reply_data.
Operation ToOperation(const v1::CreateSequenceRequest& request, const Conversion&,
                      v1::CreateSequenceResponse& response);
Operation ToOperation(const v1::GetSequenceRequest& request, const Conversion&,
                      v1::GetSequenceResponse& response);
Operation ToOperation(const v1::AttachSequenceRequest& request, const Conversion&,
                      v1::AttachSequenceResponse& response);
Operation ToOperation(const v1::ForkSequenceRequest& request, const Conversion&,
                      v1::ForkSequenceResponse&);
Operation ToOperation(const v1::TruncateSequenceRequest& request, const Conversion&,
                      v1::TruncateSequenceResponse&);
Operation ToOperation(const v1::ReleaseSequenceRequest& request, const Conversion&,
                      v1::ReleaseSequenceResponse&);
Operation ToOperation(const v1::ReservePagesRequest& request, const Conversion&,
                      v1::ReservePagesResponse&);
Operation ToOperation(const v1::ListSequencesRequest& request, const Conversion&,
                      v1::ListSequencesResponse& response);
Operation ToOperation(const v1::DrainRequest& request, const Conversion&,
                      v1::DrainResponse& response);
Operation ToOperation(const v1::PublishPagesRequest& request, const Conversion&,
                      v1::PublishPagesResponse& response);
Operation ToOperation(const v1::FindPagesRequest& request, const Conversion&,
                      v1::FindPagesResponse& response);
Operation ToOperation(const v1::KeyPagesRequest& request, const Conversion&,
                      v1::KeyPagesResponse& response);
Operation ToOperation(const v1::FetchSequencesRequest& request, const Conversion&,
                      v1::FetchSequencesResponse&);
Operation ToOperation(const v1::ResumeSequencesRequest& request, const Conversion&,
                      v1::ResumeSequencesResponse& response);
Operation ToOperation(const v1::WriteKvRequest& request, const Conversion& call,
                      v1::WriteKvResponse& response);
Operation ToOperation(const v1::ReadKvRequest& request, const Conversion& call,
                      v1::ReadKvResponse& response);
Operation ToOperation(const v1::CreateSequencesRequest& request, const Conversion&,
                      v1::CreateSequencesResponse& response);
Operation ToOperation(const v1::ForkSequencesRequest& request, const Conversion&,
                      v1::ForkSequencesResponse&);
Operation ToOperation(const v1::TruncateSequencesRequest& request, const Conversion&,
                      v1::TruncateSequencesResponse&);
Operation ToOperation(const v1::ReleaseSequencesRequest& request, const Conversion&,
                      v1::ReleaseSequencesResponse& response);
Operation ToOperation(const v1::WriteKvBatchRequest& request, const Conversion& call,
                      v1::WriteKvBatchResponse&);
Operation ToOperation(const v1::ReadKvBatchRequest& request, const Conversion& call,
                      v1::ReadKvBatchResponse& response);
Operation ToOperation(const v1::KeepPathsRequest& request, const Conversion& call,
                      v1::KeepPathsResponse&);
Operation ToOperation(const v1::DecodeRequest& request, const Conversion& call,
                      v1::DecodeResponse& response);

// `saver` is null if there is no store.
absl::Status AnswerSave(const v1::SaveCacheRequest& request, Saver* saver, int64_t page_bytes,
                        v1::SaveCacheResponse& response);

// The ids that a request names, for their leases. The request need not be valid.
template <typename Message>
std::vector<std::string> NamedSequences(const Message& request) {
  std::vector<std::string> ids;
  const auto add = [&](const std::string& id) {
    if (id.size() <= kMaxSequenceIdBytes && ids.size() < 2 * kMaxItems) ids.push_back(id);
  };
  const auto add_ids = [&](const auto& part) {
    if constexpr (requires { part.sequence_id(); }) add(part.sequence_id());
    if constexpr (requires { part.parent_id(); }) add(part.parent_id());
  };
  add_ids(request);
  if constexpr (requires { request.sequence_ids(); }) {
    for (const std::string& id : request.sequence_ids()) add(id);
  }
  if constexpr (requires { request.items(); }) {
    for (const auto& item : request.items()) add_ids(item);
  }
  return ids;
}

template <typename Message>
bool HasReaders(const Message& request) {
  if constexpr (std::is_same_v<Message, v1::DecodeRequest>) {
    return std::ranges::any_of(request.items(), &v1::DecodeItem::has_wait_for_length);
  }
  return false;
}

absl::Status CheckItemCount(int64_t items);

void DescribeTimes(const Request& work, Clock::duration since_arrival, v1::CallTimes& times);

// What the device and the layout give of GetInfo's answer. Each call makes a new instance_id.
v1::GetInfoResponse DescribeServer(const DeviceInfo& device, const BackendOptions& layout);

}  // namespace mla
