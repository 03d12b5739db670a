// The calls on page keys.
#include "server/service/checks.h"

namespace mla {

absl::StatusOr<int64_t> Validate(const v1::PublishPagesRequest& request, const Conversion&) {
  MLA_RETURN_IF_ERROR(CheckId("sequence_id", request.sequence_id()));
  MLA_RETURN_IF_ERROR(CheckPageKeys(request.page_keys()));
  return 0;
}

absl::StatusOr<int64_t> Validate(const v1::FindPagesRequest& request, const Conversion&) {
  MLA_RETURN_IF_ERROR(CheckPageKeys(request.page_keys()));
  return 0;
}

absl::StatusOr<int64_t> Validate(const v1::KeyPagesRequest& request, const Conversion&) {
  MLA_RETURN_IF_ERROR(CheckId("sequence_id", request.sequence_id()));
  return kMaxPageKeys * sizeof(PageKey);
}

Operation ToOperation(const v1::PublishPagesRequest& request, const Conversion&,
                      v1::PublishPagesResponse& response) {
  return PublishOp{request.sequence_id(), PageKeysIn(request.page_keys()), Owner{request.owner()},
                   [&response](int32_t pages) { response.set_pages(pages); }, request.revision()};
}

Operation ToOperation(const v1::FindPagesRequest& request, const Conversion&,
                      v1::FindPagesResponse& response) {
  return FindOp{PageKeysIn(request.page_keys()), [&response](int32_t pages, int32_t free_pages) {
                  response.set_pages(pages);
                  response.set_free_pages(free_pages);
                }};
}

Operation ToOperation(const v1::KeyPagesRequest& request, const Conversion&,
                      v1::KeyPagesResponse& response) {
  const auto describe = [&response](std::span<const PageKey> keys, const SequenceState& state) {
    response.mutable_page_keys()->assign(reinterpret_cast<const char*>(keys.data()),
                                         keys.size_bytes());
    response.mutable_lengths()->Add(state.lengths.begin(), state.lengths.end());
  };
  return KeyPagesOp{request.sequence_id(), Owner{request.owner()}, describe};
}

}  // namespace mla
