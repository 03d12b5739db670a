// The calls on the store.
#include "server/service/checks.h"

namespace mla {

absl::Status AnswerSave(const v1::SaveCacheRequest& request, Saver* saver, int64_t page_bytes,
                        v1::SaveCacheResponse& response) {
  if (saver == nullptr) {
    return WithReason(Reason::kUnsupported,
                      absl::UnimplementedError("the server was started without --store-dir"));
  }
  const std::optional<SaveProgress> progress =
      saver->ProgressOf(request.save() == 0 ? saver->Start() : request.save());
  if (!progress)
    return InvalidRequest("save is ", request.save(),
                          ", which is none of this server's: it may have restarted");
  response.set_save(progress->save);
  response.set_done(progress->done);
  response.set_sequences(progress->sequences);
  response.set_sequences_done(progress->sequences_done);
  response.set_pages_written(progress->pages_written);
  response.set_bytes_written(progress->pages_written * page_bytes);
  // A path in it need not be UTF-8.
  response.set_error(absl::CEscape(progress->error.message()));
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Validate(const v1::ResumeSequencesRequest& request,
                                 const Conversion& call) {
  MLA_RETURN_IF_ERROR(CheckItems(request, [](const v1::ResumeItem& item) {
    return CheckId("sequence_id", item.sequence_id());
  }));
  return request.items_size() * (sizeof(v1::ResumedSequence) + 8 * call.layout.layers);
}

Operation ToOperation(const v1::ResumeSequencesRequest& request, const Conversion&,
                      v1::ResumeSequencesResponse& response) {
  Batched<ResumeOp> op;
  for (const v1::ResumeItem& item : request.items()) {
    const auto report = [result = response.add_items()](
                            Reason reason, std::span<const int32_t> lengths, bool behind) {
      result->set_reason(static_cast<v1::ErrorReason>(reason));
      result->mutable_lengths()->Add(lengths.begin(), lengths.end());
      result->set_behind(behind);
    };
    op.items.push_back(
        {item.sequence_id(), Owner{item.owner()}, item.revision(), item.epoch(), report});
  }
  return op;
}

}  // namespace mla
