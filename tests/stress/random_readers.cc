// RandomCaller as a writer and its reader at once.
#include "tests/stress/random_caller.h"

namespace mla::stress {

// The reader sets off just before the write whose rows it wants, and either may arrive first. The
// write often replaces rows, so the layer may already be long enough. Then the reader asks again,
// after a rollback.
void RandomCaller::ReadAlongside() {
  Operation write = MakeWrite();
  const Access access = write.effect.front();
  if (model_.Predict(write.effect) != Code::kOk) return;
  const auto length = static_cast<uint32_t>(*access.position + access.rows.size());
  const Rows query = PickRows(1);
  v1::DecodeRequest request;
  request.set_layer(access.layer);
  request.set_heads(1);
  request.set_softmax_scale(0.03F);
  *request.mutable_query() = pool_.Queries(query);
  v1::DecodeItem& item = *request.add_items();
  item.set_sequence_id(access.id);
  item.set_query_tokens(1);
  item.set_wait_for_length(length);
  item.set_epoch(access.epoch);

  RawCall reader;
  reader.Start(*link_, "Decode", ToBuffer(request.SerializeAsString()));
  ++tally_["Decode sent"];
  Run(write, Mishap::kNone);
  const ModelSequence& sequence = model_.sequences.at(access.id);
  const Rows rows = sequence.layers[access.layer];
  const bool written =
      sequence.revisions[access.layer] == access.revision;  // Or the cache is full.
  v1::DecodeResponse reply;
  const auto check = [&](const absl::Status& status, Code expected, const char* what) {
    NoticeInterruption(status);
    if (FoundNoRoom(write.effect, status)) return;
    Check(status.code() == expected, "a ", what, " got ", status.ToString());
    Check(!status.ok() || pool_.Attends(query, rows, request.softmax_scale(),
                                        BytesOf(reply.output().data()), {}),
          "a ", what, " attended over the wrong rows");
    ++tally_[what];
  };
  if (!written) {
    reader.context().TryCancel();
    return check(reader.Finish(), Code::kCancelled, "reader without a write");
  }
  check(reader.Finish(&reply), Code::kOk, "reader");

  const uint32_t cut = Percent(50) ? length : UpTo(length);
  Run(MakeTruncate(access.id, cut, sequence.owner), Mishap::kNone);
  check(Send("Decode", request, &reply), cut < length ? Code::kAborted : Code::kOk,
        cut < length ? "reader of replaced rows" : "late reader");
}

}  // namespace mla::stress
