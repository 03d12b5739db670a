// RandomCaller's calls that make, list and end sequences.
#include <algorithm>

#include "absl/strings/match.h"
#include "tests/stress/random_caller.h"

namespace mla::stress {

Code RandomCaller::PickParent(v1::ForkSequenceRequest& request, ModelSequence& child) {
  request.set_parent_id(PickId());
  request.set_parent_owner(Percent(5) ? random_() : PickOwner(model_, request.parent_id()));
  const auto found = model_.sequences.find(request.parent_id());
  if (found == model_.sequences.end()) return Code::kNotFound;
  ModelSequence& parent = found->second;
  if (!parent.Admits(request.parent_owner())) return Code::kAborted;
  child.layers = parent.layers;
  child.may_share = parent.may_share = true;
  if (Percent(50)) return Code::kOk;
  request.set_length(Percent(20) ? parent.Shortest() + 1 : UpTo(parent.Shortest()));
  for (Rows& rows : child.layers) rows.resize(request.length());
  return request.length() > parent.Shortest() ? Code::kOutOfRange : Code::kOk;
}

void RandomCaller::Create(bool fork) {
  const bool batch = Percent(40);
  v1::CreateSequencesRequest creates;
  v1::ForkSequencesRequest forks;
  std::map<std::string, ModelSequence> children;
  Code predicted = Code::kOk;
  for (size_t left = batch ? kMaxSequences - model_.sequences.size() : 1; left > 0; --left) {
    const std::string id = absl::StrCat(prefix_, ids_made_++);
    ModelSequence& child = children[id];
    child.owner = Percent(80) ? random_() : 0;
    const auto name = [&](auto* item) {
      item->set_sequence_id(id);
      item->set_owner(child.owner);
      return item;
    };
    name(creates.add_items());
    if (fork && predicted == Code::kOk) predicted = PickParent(*name(forks.add_items()), child);
  }
  const auto send = [&](Mishap mishap) {
    const auto send_as = [&](const std::string& method, const auto& request) {
      return batch ? Send(method + "s", request, nullptr, mishap)
                   : Send(method, request.items(0), nullptr, mishap);
    };
    return fork ? send_as("ForkSequence", forks) : send_as("CreateSequence", creates);
  };
  // A late batch would be refused or not by which of its sequences had been released meanwhile.
  const bool may_abandon = predicted == Code::kOk && children.size() == 1;
  const std::string id = children.begin()->first;
  for (const auto& [made, child] : children) doubtful_.insert(made);
  absl::Status status = send(may_abandon ? PickMishap() : Mishap::kNone);
  if (IsAbandoned(status)) {
    may_return_.insert(id);
    status = send(Mishap::kNone);
    if (absl::IsAlreadyExists(status)) status = absl::OkStatus();
  }
  Check(status.code() == predicted, "making ", id, " gave ", status.ToString());
  doubtful_.clear();
  if (!status.ok()) return;
  model_.sequences.merge(children);
  if (Percent(10)) Check(absl::IsAlreadyExists(send(Mishap::kNone)), id, " was made twice");
}

void RandomCaller::Release(const std::string& id, Mishap mishap) {
  v1::ReleaseSequenceRequest request;
  request.set_sequence_id(id);
  request.set_owner(OwnerOf(model_, id));
  doubtful_.insert(id);
  const absl::Status status = Send("ReleaseSequence", request, nullptr, mishap);
  Must(IsAbandoned(status) ? Send("ReleaseSequence", request, nullptr) : status);
  Forget(request.sequence_id());
}

void RandomCaller::ReleaseSeveral() {
  v1::ReleaseSequencesRequest request;
  std::vector<uint32_t> not_owned;
  std::vector<std::string> released;
  for (const std::string& id : PickIds()) {
    const bool stranger = Percent(30) && model_.sequences.contains(id);
    if (stranger) not_owned.push_back(request.items_size());
    if (!stranger) released.push_back(id);
    v1::ReleaseSequenceRequest& item = *request.add_items();
    item.set_sequence_id(id);
    item.set_owner(stranger ? random_() : OwnerOf(model_, id));
  }
  v1::ReleaseSequencesResponse reply;
  doubtful_.insert(released.begin(), released.end());
  Must(Send("ReleaseSequences", request, &reply));
  Check(std::ranges::equal(reply.not_owned(), not_owned), "ReleaseSequences gave ",
        reply.ShortDebugString());
  for (const std::string& id : released) Forget(id);
}

void RandomCaller::Forget(const std::string& id) {
  if (may_return_.contains(id)) {
    recent_.clear();  // Nothing can be predicted of the calls that name it.
  } else {
    unknown_id_ = id;
  }
  model_.sequences.erase(id);
  doubtful_.erase(id);
}

void RandomCaller::ReleaseAsStranger() {
  v1::ReleaseSequenceRequest request;
  request.set_sequence_id(model_.sequences.begin()->first);
  request.set_owner(random_());
  const absl::Status status = Send("ReleaseSequence", request, nullptr);
  Check(absl::IsAborted(status), "a stranger's release gave ", status.ToString());
}

void RandomCaller::Attach() {
  const std::string id = PickId();
  v1::AttachSequenceRequest request;
  request.set_sequence_id(id);
  request.set_owner(random_());
  request.set_previous_owner(Percent(10) ? random_() : OwnerOf(model_, id));
  const Code predicted = !model_.sequences.contains(id)                    ? Code::kNotFound
                         : request.previous_owner() == OwnerOf(model_, id) ? Code::kOk
                                                                           : Code::kAborted;
  // A late duplicate that expects no owner could succeed again, once the sequence has lost this
  // one.
  const Mishap mishap = request.previous_owner() == 0 ? Mishap::kNone : PickMishap();
  v1::AttachSequenceResponse reply;
  unheard_ = {{{.id = id, .owner = request.previous_owner(), .heir = request.owner()}}};
  absl::Status status = Send("AttachSequence", request, &reply, mishap);
  if (IsAbandoned(status) || Percent(10)) status = Send("AttachSequence", request, &reply);
  unheard_.clear();
  Check(status.code() == predicted, "AttachSequence gave ", status.ToString());
  if (!status.ok()) return;
  ModelSequence& sequence = model_.sequences.at(id);
  sequence.owner = request.owner();
  Check(sequence.Matches(reply), "AttachSequence gave ", reply.ShortDebugString());
}

void RandomCaller::RenewLeases() {
  v1::RenewLeasesRequest request;
  while (Percent(70)) request.add_sequence_ids(PickId());
  Must(Send("RenewLeases", request, nullptr));
}

void RandomCaller::ReleaseAll() {
  while (!model_.sequences.empty()) Release(model_.sequences.begin()->first, Mishap::kNone);
  List();
}

// Reserved pages never move to the host, so too many would keep other sequences there for good.
bool RandomCaller::MayReserve(const std::string& id) const {
  if (!shape_.HasHostTier()) return true;
  return reserves_beside_host_ && std::ranges::all_of(model_.sequences, [&](const auto& named) {
           return named.first == id || named.second.reserved_tokens == 0;
         });
}

// Never abandoned, since nothing could fence it out.
void RandomCaller::Reserve() {
  v1::ReservePagesRequest request;
  request.set_sequence_id(PickId());
  request.set_owner(PickOwner(model_, request.sequence_id()));
  request.set_tokens(Percent(30) || !MayReserve(request.sequence_id()) ? 0
                                                                       : UpTo(shape_.max_length));
  const absl::Status status = Send("ReservePages", request, nullptr);
  const auto found = model_.sequences.find(request.sequence_id());
  if (found == model_.sequences.end()) {
    return Check(absl::IsNotFound(status), "ReservePages gave ", status.ToString());
  }
  ModelSequence& sequence = found->second;
  if (!sequence.Admits(request.owner())) {
    return Check(absl::IsAborted(status), "a stranger's ReservePages gave ", status.ToString());
  }
  const uint32_t room = sequence.Pages(shape_.page_tokens) * shape_.page_tokens;
  const bool full = absl::StartsWith(status.message(), "the cache is full") &&
                    (sequence.may_share || request.tokens() > room);
  Check(status.ok() || FoundNoRoom({{.id = request.sequence_id()}}, status) || full,
        "ReservePages gave ", status.ToString());
  if (status.ok()) sequence.reserved_tokens = request.tokens();
}

int64_t RandomCaller::List() {
  v1::ListSequencesRequest request;
  request.set_prefix(prefix_);
  request.set_page_size(UpTo(3));
  auto next = model_.sequences.begin();
  int64_t pages = 0;
  do {
    v1::ListSequencesResponse reply;
    Must(Send("ListSequences", request, &reply));
    for (const v1::SequenceSummary& listed : reply.sequences()) {
      const std::string& id = listed.sequence_id();
      if (may_return_.contains(id) && !model_.sequences.contains(id)) {
        ++tally_["came back after its release"];
        Release(id, Mishap::kNone);
        continue;
      }
      Check(next != model_.sequences.end() && next->first == id, id, " is listed out of turn");
      const ModelSequence& sequence = (next++)->second;
      Check(listed.length() == sequence.Longest() &&
                listed.pages() == sequence.Pages(shape_.page_tokens),
            "the listing has ", listed.ShortDebugString(), ", expected ", sequence.Longest(),
            " rows in ", sequence.Pages(shape_.page_tokens), " pages");
      pages += listed.pages();
    }
    request.set_page_token(reply.next_page_token());
  } while (!request.page_token().empty());
  Check(next == model_.sequences.end(), "a sequence is missing from the listing");
  return pages;
}

}  // namespace mla::stress
