// RandomCaller's calls on page keys. The keys of prefixes are derived from the rows themselves, and
// KeyPages's are kept with the rows that they were given for, so whatever a key finds is known.
#include <algorithm>

#include "mla/prompt.h"
#include "tests/stress/random_caller.h"

namespace mla::stress {
namespace {

constexpr size_t kRememberedKeys = 6;

uint32_t CountKeys(const std::string& keys) { return keys.size() / kPageKeyBytes; }

bool AgreeAsFarAsBothGo(const Rows& a, const Rows& b) {
  return std::equal(a.begin(), a.begin() + std::min(std::ssize(a), std::ssize(b)), b.begin());
}

}  // namespace

void RandomCaller::Remember(const KeyedRows& keyed) {
  std::deque<KeyedRows>& kept = keyed.is_prefix ? prefixes_ : snapshots_;
  kept.push_back(keyed);
  if (kept.size() > kRememberedKeys) kept.pop_front();
}

uint32_t RandomCaller::Find(const std::string& keys) {
  v1::FindPagesRequest request;
  request.set_page_keys(keys);
  v1::FindPagesResponse reply;
  Must(Send("FindPages", request, &reply));
  Check(reply.pages() <= CountKeys(keys), "FindPages gave ", reply.ShortDebugString());
  return reply.pages();
}

std::optional<uint32_t> RandomCaller::PublishKeys(const std::string& id, uint64_t owner,
                                                  uint64_t revision, const std::string& keys) {
  v1::PublishPagesRequest request;
  request.set_revision(revision);
  request.set_sequence_id(id);
  request.set_owner(owner);
  request.set_page_keys(keys);
  v1::PublishPagesResponse reply;
  const absl::Status status = Send("PublishPages", request, &reply);
  // It is fenced as a truncation is.
  Check(
      status.code() ==
          model_.Predict({{.id = id, .owner = owner, .revision = revision, .cut = LayerLengths()}}),
      "PublishPages gave ", status.ToString());
  if (!status.ok()) return std::nullopt;
  model_.sequences.at(id).has_keys = true;
  return reply.pages();
}

void RandomCaller::Publish() {
  const std::string id = PickId();
  KeyedRows prefix = {.is_prefix = true};
  std::vector<uint32_t> tokens;
  if (model_.sequences.contains(id)) {
    const ModelSequence& sequence = model_.sequences.at(id);
    prefix.layers = sequence.layers;
    for (uint32_t i = 0; i < sequence.Shortest(); ++i) {
      tokens.push_back(sequence.layers[0][i] * RowPool::kRows + sequence.layers[1][i]);
    }
  }
  const uint32_t full_pages = tokens.size() / shape_.page_tokens;
  // No row has this token, so its key stands for a page that some layer has not filled.
  if (Percent(30)) tokens.resize(tokens.size() + shape_.page_tokens, UINT32_MAX);
  const char* tenant = has_two_tenants_ && Percent(30) ? "other" : "";
  prefix.keys = Must(PageKeysOf({tokens, prefix_ + tenant}, shape_.page_tokens));
  const uint64_t revision = Percent(10) ? UpTo(revision_) : revision_;
  const std::optional<uint32_t> pages =
      PublishKeys(id, PickOwner(model_, id), revision, prefix.keys);
  if (!pages) return;
  Check(*pages == full_pages || (*pages < full_pages && has_two_tenants_), "PublishPages took ",
        *pages, " of ", full_pages, " full pages");
  if (*pages < full_pages) ++tally_["keys: page published under another key"];
  for (Rows& rows : prefix.layers) rows.resize(full_pages * shape_.page_tokens);
  if (*pages > 0) Remember(prefix);
}

std::optional<RandomCaller::KeyedRows> RandomCaller::KeyPages(const std::string& id,
                                                              uint64_t owner) {
  v1::KeyPagesRequest request;
  request.set_sequence_id(id);
  request.set_owner(owner);
  v1::KeyPagesResponse reply;
  const absl::Status status = Send("KeyPages", request, &reply);
  Check(status.code() == model_.Predict({{.id = id, .owner = owner}}), "KeyPages gave ",
        status.ToString());
  if (!status.ok()) return std::nullopt;
  ModelSequence& sequence = model_.sequences.at(id);
  sequence.has_keys = true;
  Check(std::ranges::equal(reply.lengths(), sequence.layers, {}, {}, &Rows::size) &&
            reply.page_keys().size() == sequence.PagesWithRows(shape_.page_tokens) * kPageKeyBytes,
        "KeyPages gave ", reply.ShortDebugString());
  return KeyedRows{reply.page_keys(), sequence.layers};
}

void RandomCaller::TakeSnapshot() {
  const std::string id = PickId();
  const std::optional<KeyedRows> snapshot = KeyPages(id, PickOwner(model_, id));
  if (!snapshot) return;
  // An abandoned write may still come, and take a key away.
  Check(Find(snapshot->keys) == CountKeys(snapshot->keys) || may_abandon_,
        "a key from KeyPages finds no page");
  Remember(*snapshot);
}

// A snapshot may find more rows than it has itself, so the model learns them by reading.
void RandomCaller::AdoptFound(const std::string& id, const KeyedRows& wanted,
                              const v1::CreateSequenceResponse& found) {
  const std::vector lengths(found.lengths().begin(), found.lengths().end());
  const uint32_t page_tokens = shape_.page_tokens;
  Check(lengths.size() == ModelSequence::kLayers || (lengths.empty() && wanted.keys.empty()), id,
        " was made with ", lengths.size(), " lengths");
  ModelSequence& sequence = model_.sequences.at(id);
  for (uint32_t layer = 0; layer < lengths.size(); ++layer) {
    sequence.layers[layer] = pool_.Identify(ReadLayer(id, layer, lengths[layer]).rows());
    Check(AgreeAsFarAsBothGo(sequence.layers[layer], wanted.layers[layer]),
          "a page has changed since it was given its key");
  }
  Check(ServerHolds(id, sequence), "page keys found rows that were never written");
  Check(sequence.Longest() <= CountKeys(wanted.keys) * page_tokens, id,
        " has more pages than keys");
  if (!wanted.is_prefix) {
    if (sequence.Longest() % page_tokens != 0) ++tally_["keys: partial page found"];
    if (sequence.Longest() != sequence.Shortest()) ++tally_["keys: uneven layers found"];
    return;
  }
  Check(sequence.Longest() == sequence.Shortest() && sequence.Longest() % page_tokens == 0 &&
            sequence.Longest() <= wanted.layers[0].size(),
        "a prefix of ", wanted.layers[0].size(), " rows found ", sequence.Longest());
  ++tally_[sequence.Longest() == wanted.layers[0].size() ? "keys: whole prefix found"
                                                         : "keys: prefix gone"];
}

std::vector<std::string> RandomCaller::CreateFrom(const std::vector<KeyedRows>& wanted) {
  v1::CreateSequencesRequest request;
  std::vector<std::string> ids;
  for (const KeyedRows& keyed : wanted) {
    v1::CreateSequenceRequest& item = *request.add_items();
    item.set_sequence_id(ids.emplace_back(absl::StrCat(prefix_, ids_made_++)));
    item.set_owner(random_());
    item.set_page_keys(keyed.keys);
    model_.sequences[ids.back()] = {.owner = item.owner(), .has_keys = true};
    doubtful_.insert(ids.back());
  }
  for (auto& [id, sequence] : model_.sequences) sequence.may_share |= sequence.has_keys;
  v1::CreateSequencesResponse reply;
  Must(wanted.size() > 1 ? Send("CreateSequences", request, &reply)
                         : Send("CreateSequence", request.items(0), reply.add_items()));
  Check(reply.items_size() == request.items_size(), "CreateSequences gave ",
        reply.ShortDebugString());
  for (int i = 0; i < reply.items_size(); ++i) AdoptFound(ids[i], wanted[i], reply.items(i));
  doubtful_.clear();
  return ids;
}

void RandomCaller::CreateFromPrefixes() {
  if (prefixes_.empty()) return Publish();
  std::vector<KeyedRows> wanted(1 + UpTo(kMaxSequences - model_.sequences.size() - 1));
  for (KeyedRows& prefix : wanted) {
    prefix = prefixes_[UpTo(prefixes_.size() - 1)];
    if (!Percent(20)) continue;
    // Nothing may be found from an unknown key on, though the keys after it are known.
    const uint32_t page = UpTo(prefix.layers[0].size() / shape_.page_tokens - 1);
    prefix.keys[page * kPageKeyBytes + UpTo(kPageKeyBytes - 1)] ^= 1;
    for (Rows& rows : prefix.layers) rows.resize(page * shape_.page_tokens);
    Check(Find(prefix.keys) <= page, "FindPages passed over an unknown key");
  }
  CreateFrom(wanted);
}

// What the destination of a move sees. The source is this server as it was a while ago, so some of
// the keys are known, and others are given to pages again.
void RandomCaller::Move() {
  const bool fresh = snapshots_.empty() || Percent(30);
  if (fresh) TakeSnapshot();
  if (snapshots_.empty()) return;
  const KeyedRows source = fresh ? snapshots_.back() : snapshots_[UpTo(snapshots_.size() - 1)];
  const std::string id = CreateFrom({source}).front();
  const uint64_t owner = OwnerOf(model_, id);
  for (uint32_t layer = 0; layer < ModelSequence::kLayers; ++layer) {
    const Rows& rows = source.layers[layer];
    const uint32_t position = std::min<size_t>(rows.size(), LengthOf(model_, id, layer));
    Run(MakeWrite({.id = id,
                   .owner = owner,
                   .layer = layer,
                   .revision = ++revision_,
                   .epoch = ++epoch_,
                   .position = position,
                   .rows = {rows.begin() + position, rows.end()}}),
        Mishap::kNone);
  }
  if (model_.sequences.at(id).layers != source.layers) return;  // The cache is full.
  const uint32_t known = Find(source.keys);
  if (PublishKeys(id, owner, revision_, source.keys) > known) ++tally_["keys: moved page"];
}

std::map<std::string, std::string> RandomCaller::KeyAllPages() {
  std::map<std::string, std::string> keys;
  for (const auto& [id, sequence] : model_.sequences) keys[id] = KeyPages(id, 0).value().keys;
  return keys;
}

// Sequences share a page if they have its key. A reserved page has none, and may be shared too.
void RandomCaller::CheckOwnPages() {
  const std::map<std::string, std::string> keys = KeyAllPages();
  v1::ListSequencesRequest request;
  request.set_prefix(prefix_);
  v1::ListSequencesResponse reply;
  Must(Send("ListSequences", request, &reply));
  if (reply.sequences_size() != std::ssize(keys) || KeyAllPages() != keys) {
    return Check(may_abandon_, "pages changed with no call on its way");
  }
  std::map<std::string, int> holders;
  int64_t all_reserved = 0;
  for (const v1::SequenceSummary& listed : reply.sequences()) {
    const std::string& own = keys.at(listed.sequence_id());
    for (size_t at = 0; at < own.size(); at += kPageKeyBytes)
      ++holders[own.substr(at, kPageKeyBytes)];
    all_reserved += listed.pages() - CountKeys(own);
  }
  for (const v1::SequenceSummary& listed : reply.sequences()) {
    const std::string& own = keys.at(listed.sequence_id());
    int64_t alone = 0;
    for (size_t at = 0; at < own.size(); at += kPageKeyBytes) {
      alone += holders[own.substr(at, kPageKeyBytes)] == 1 ? 1 : 0;
    }
    const int64_t reserved = listed.pages() - CountKeys(own);
    Check(listed.own_pages() <= alone + reserved &&
              listed.own_pages() >= alone - (all_reserved - reserved),
          "the listing has ", listed.ShortDebugString(), ", but ", alone,
          " of its keys are its own");
    if (all_reserved == 0 && alone < listed.pages()) ++tally_["keys: exact own_pages of a sharer"];
  }
}

void RandomCaller::CheckFreePagesAlone() {
  const auto free_pages = [&] { return Must(client_.GetInfo()).free_pages(); };
  // With a host tier, they also change as sequences fall idle.
  const auto are_free = [&](uint64_t pages) {
    return shape_.HasHostTier() || free_pages() == pages;
  };
  while (!model_.sequences.empty()) {
    v1::ListSequencesRequest request;
    request.set_prefix(prefix_);
    v1::ListSequencesResponse reply;
    Must(Send("ListSequences", request, &reply));
    const uint64_t expected = free_pages() + reply.sequences(0).own_pages();
    Release(reply.sequences(0).sequence_id(), Mishap::kNone);
    Check(are_free(expected), "releasing ", reply.sequences(0).ShortDebugString(), " left ",
          free_pages(), " pages free, expected ", expected);
  }
  for (const KeyedRows& prefix : prefixes_) {
    v1::FindPagesRequest request;
    request.set_page_keys(prefix.keys);
    v1::FindPagesResponse reply;
    Must(Send("FindPages", request, &reply));
    const std::string id = CreateFrom({prefix}).front();
    Check(reply.pages() * shape_.page_tokens == LengthOf(model_, id, 0) &&
              are_free(reply.free_pages()) && (shape_.prefix_cache || reply.pages() == 0),
          "FindPages gave ", reply.ShortDebugString(), " for ", LengthOf(model_, id, 0), " rows");
    if (reply.pages() > 0) ++tally_["keys: prefix that outlived its sequences"];
    Release(id, Mishap::kNone);
  }
}

}  // namespace mla::stress
