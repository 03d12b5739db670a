// RandomCaller's saves, and what it requires of its sequences after a restart.
#include <algorithm>
#include <thread>

#include "absl/strings/match.h"
#include "tests/stress/random_caller.h"

namespace mla::stress {
namespace {

bool HasAtLeast(const ModelSequence& sequence, const auto& lengths) {
  return std::ranges::equal(lengths, sequence.layers, std::less_equal(), {}, &Rows::size);
}

std::string Describe(const std::vector<ModelSequence>& outcomes) {
  std::string text;
  for (const ModelSequence& it : outcomes) {
    absl::StrAppendFormat(&text, "\n  %d and %d rows, %d saved%s, revision %d, owner %d",
                          it.layers[0].size(), it.layers[1].size(), it.saved_rows.value_or(0),
                          it.as_saved ? " and unchanged" : "", std::ranges::max(it.revisions),
                          it.owner);
  }
  return text;
}

}  // namespace

void RandomCaller::Save() {
  v1::SaveCacheRequest request;
  v1::SaveCacheResponse save;
  if (Percent(10)) {
    request.set_save(random_());
    Check(absl::IsInvalidArgument(Send("SaveCache", request, &save)), "any number names a save");
    request.Clear();
  }
  for (; !save.done(); request.set_save(save.save())) {
    if (request.save() != 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    Must(Send("SaveCache", request, &save));
  }
  ++tally_[save.error().empty() ? "store: whole save" : "store: save that lacked room"];
  if (!save.error().empty()) {
    return Check(absl::StrContains(save.error(), "do not fit"), "a save gave ", save.error());
  }
  for (auto& [id, sequence] : model_.sequences) {
    sequence.saved_rows = sequence.may_repeat ? 0 : sequence.Shortest();
    sequence.as_saved = !sequence.may_repeat;
  }
}

void RandomCaller::Rejoin() {
  Reconnect();
  region_.reset();
  direct_.reset();
  client_ = server_.Connect();
}

void RandomCaller::ReleaseDoubtful() {
  may_abandon_ = false;
  for (const std::string& id : std::set(doubtful_)) {
    v1::ReleaseSequenceRequest request;
    request.set_sequence_id(id);
    Must(Send("ReleaseSequence", request, nullptr));
    Forget(id);
  }
}

void RandomCaller::GiveUpAll() {
  Rejoin();
  for (const auto& [id, sequence] : model_.sequences) doubtful_.insert(id);
  may_return_.insert(doubtful_.begin(), doubtful_.end());
  ReleaseDoubtful();
  unheard_.clear();
  List();
}

v1::ResumedSequence RandomCaller::Resume(const std::string& id, uint64_t owner) {
  const ModelSequence& sequence = model_.sequences.at(id);
  v1::ResumeSequencesRequest request;
  v1::ResumeItem& item = *request.add_items();
  item.set_sequence_id(id);
  item.set_owner(owner);
  item.set_revision(std::ranges::max(sequence.revisions));
  item.set_epoch(epoch_);
  v1::ResumeSequencesResponse reply;
  Must(Send("ResumeSequences", request, &reply));
  Check(reply.items_size() == 1, "ResumeSequences gave ", reply.ShortDebugString());
  return reply.items(0);
}

void RandomCaller::ResumeAndNoMore() {
  Rejoin();
  for (const auto& [id, sequence] : model_.sequences) {
    if (Resume(id, 0).behind()) ++tally_["store: resumed, and not truncated"];
  }
}

void RandomCaller::Recover(bool all_were_saved) {
  Rejoin();
  ReleaseDoubtful();
  const std::vector<CacheModel> outcomes = model_.Outcomes(std::exchange(unheard_, {}));
  for (const auto& [id, last_heard] : std::map(model_.sequences)) {
    std::vector<ModelSequence> possible;
    possible.reserve(outcomes.size());
    for (const CacheModel& outcome : outcomes) possible.push_back(outcome.sequences.at(id));
    RecoverSequence(id, std::move(possible), all_were_saved);
  }
  List();  // It has no other, so those that were released have stayed so.
}

// It reads rows only to tell outcomes apart, so that later calls meet pages that are on the disk.
void RandomCaller::RecoverSequence(const std::string& id, std::vector<ModelSequence> possible,
                                   bool was_saved) {
  v1::GetSequenceRequest get;
  get.set_sequence_id(id);
  v1::GetSequenceResponse held;
  const absl::Status first_look = Send("GetSequence", get, &held);
  Check(first_look.ok() || (absl::IsNotFound(first_look) && !was_saved), "after a restart ", id,
        " gave ", first_look.ToString());
  if (Percent(20)) {
    Check(Resume(id, random_()).reason() != v1::ERROR_REASON_UNSPECIFIED &&
              Send("GetSequence", get, &held).code() == first_look.code(),
          "a stranger has resumed ", id);
  }
  const v1::ResumedSequence resumed = Resume(id, 0);
  const std::string found = absl::StrCat(id, " came back as ", resumed.ShortDebugString());
  if (resumed.reason() != v1::ERROR_REASON_UNSPECIFIED) {
    Check(resumed.reason() == v1::ERROR_REASON_SEQUENCE_NOT_FOUND && !first_look.ok() &&
              !model_.sequences.at(id).saved_rows,
          found, ", though it was saved");
    ++tally_["store: sequence that was never saved"];
    return Forget(id);
  }
  Check(resumed.behind() != first_look.ok(), found, " after ", first_look.ToString());
  Must(Send("GetSequence", get, &held));
  Check(std::ranges::equal(held.lengths(), resumed.lengths()), found, ", but is not so");

  const std::string expected = Describe(possible);
  const bool was_unchanged = std::ranges::all_of(possible, &ModelSequence::as_saved);
  std::erase_if(possible, [&](const ModelSequence& sequence) {
    if (sequence.owner != held.owner()) return true;
    if (!resumed.behind()) return !sequence.Matches(held);
    return sequence.as_saved || !HasAtLeast(sequence, held.lengths()) ||
           std::ranges::min(held.lengths()) < sequence.saved_rows.value_or(0);
  });
  for (ModelSequence& sequence : possible) {
    for (int layer = 0; layer < ModelSequence::kLayers; ++layer) {
      sequence.layers[layer].resize(held.lengths(layer));
    }
    if (resumed.behind()) sequence.revisions = {};  // A truncation follows.
  }
  Check(!possible.empty(), found, " with ", held.ShortDebugString(), ", but its calls allow only",
        expected);
  const auto like_first = [&](const ModelSequence& sequence) {
    return sequence.layers == possible[0].layers;
  };
  if (!std::ranges::all_of(possible, like_first) || Percent(10)) {
    std::erase_if(possible, [&](const ModelSequence& it) { return !ServerHolds(id, it); });
    Check(!possible.empty(), found, ", with wrong rows");
  }
  ++tally_[resumed.behind() ? "store: sequence that was behind"
           : was_unchanged  ? "store: sequence unchanged since a save"
                            : "store: other whole sequence"];

  const auto fenced_like_first = [&](const ModelSequence& sequence) {
    return sequence.revisions == possible[0].revisions && sequence.epochs == possible[0].epochs;
  };
  const bool needs_fence = resumed.behind() || !std::ranges::all_of(possible, fenced_like_first);
  ModelSequence& sequence = model_.sequences.at(id) = possible[0];
  sequence.reserved_tokens = 0;
  sequence.may_repeat = false;
  sequence.saved_rows = sequence.Shortest();
  sequence.as_saved = true;
  if (needs_fence) Run(MakeTruncate(id, sequence.Longest(), sequence.owner), Mishap::kNone);
}

}  // namespace mla::stress
