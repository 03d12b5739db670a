// The calls of a Decoder that drop rows.
//
// Readers take no part in them: one that miscounted its writer's rollbacks would see rejected rows.
#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "decoder_core.h"
#include "failures.h"
#include "kernels/base/status_macros.h"
#include "mla/decoder.h"

namespace mla {
namespace {

using Record = DecoderCore::Record;

// `lengths` has one for all layers, or one for each.
void CutRecord(Record& record, std::span<const uint32_t> lengths) {
  for (size_t layer = 0; layer < record.lengths.size(); ++layer) {
    record.Cut(layer, lengths[layer % lengths.size()]);
  }
  ++record.revision;
  ++record.epoch;
}

// After a cut that the caller chose, which may have dropped every row that the server lacks.
void Mend(Record& record) {
  if (!record.good_lengths) return;
  std::vector<uint32_t>& good = *record.good_lengths;
  std::ranges::transform(good, record.lengths, good.begin(), std::ranges::min);
  if (good == record.lengths) record.good_lengths.reset();
}

// Whether this repeats a Keep that got no answer, with no change to the sequence in between.
bool RepeatsKeep(const Decoder::Path& path, const std::vector<uint32_t>& layers) {
  const Record& record = DecoderCore::RecordOf(*path.sequence);
  const auto& earlier = record.unconfirmed_keep;
  return record.HasUnconfirmedKeep() && earlier->position == path.position &&
         earlier->tokens == path.tokens && earlier->layers == layers;
}

// The lengths that keeping `path` leaves.
std::vector<uint32_t> KeptLengths(const Decoder::Path& path, const std::vector<uint32_t>& layers) {
  if (RepeatsKeep(path, layers)) {
    return DecoderCore::RecordOf(*path.sequence).unconfirmed_keep->lengths;
  }
  std::vector<uint32_t> lengths = path.sequence->lengths();
  for (const uint32_t layer : layers) {
    if (lengths[layer] <= path.position) continue;
    const auto end = std::ranges::lower_bound(path.tokens, lengths[layer] - path.position);
    lengths[layer] = path.position + (end - path.tokens.begin());
  }
  return lengths;
}

// Whether the rows that the layer keeps of its tree, if it has one, lead down from a root.
bool FollowsTree(const Decoder::Path& path, uint32_t layer) {
  const Record& record = DecoderCore::RecordOf(*path.sequence);
  const std::vector<int32_t>& tree = record.trees[layer];
  const int64_t start = record.lengths[layer] - std::ssize(tree);
  int64_t parent = -1;
  for (int64_t token = 0; token < std::ssize(tree); ++token) {
    const int64_t offset = start + token - path.position;
    if (offset >= 0 && !std::ranges::binary_search(path.tokens, offset)) continue;
    if (tree[token] != std::exchange(parent, token)) return false;
  }
  return true;
}

bool LacksRows(TrackedSequence* sequence) {
  return DecoderCore::RecordOf(*sequence).good_lengths.has_value();
}

absl::Status CheckPath(const Decoder::Path& path, const std::vector<uint32_t>& layers) {
  MLA_RETURN_IF_ERROR(DecoderCore::CheckNotReader(*path.sequence));
  if (std::ranges::adjacent_find(path.tokens, std::greater_equal()) != path.tokens.end()) {
    return absl::InvalidArgumentError("tokens must rise, as they do from a tree's root");
  }
  if (RepeatsKeep(path, layers) || LacksRows(path.sequence)) return absl::OkStatus();
  int64_t longest = 0;
  for (const uint32_t layer : layers) {
    if (!FollowsTree(path, layer)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "tokens is [", absl::StrJoin(path.tokens, ", "), "] at position ", path.position,
          ", expected a path from a root down the tree in layer ", layer));
    }
    longest = std::max<int64_t>(longest, path.sequence->lengths()[layer]);
  }
  MLA_RETURN_IF_ERROR(CheckRange("position", path.position, 0, longest, "the longest layer"));
  if (path.tokens.empty()) return absl::OkStatus();
  return CheckRange("tokens' last", path.tokens.back(), 0, longest - path.position - 1,
                    "the rows after position");
}

// Whether its tokens are the tree's first, so that no row has to move.
bool IsInPlace(const Decoder::Path& path) {
  return path.tokens.empty() || path.tokens.back() + 1 == path.tokens.size();
}

}  // namespace

absl::Status Decoder::Truncate(const std::vector<Cut>& cuts, const CallOptions& options) const {
  MLA_ASSIGN_OR_RETURN(const auto sequences, core_->Gather(cuts, [&](const Cut& cut) {
    MLA_RETURN_IF_ERROR(DecoderCore::CheckNotReader(*cut.sequence));
    if (cut.lengths.size() == 1 || cut.lengths.size() == core_->layers) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat("lengths has ", cut.lengths.size(),
                                                   " entries, expected 1 or ", core_->layers));
  }));
  MLA_RETURN_IF_ERROR(DecoderCore::CheckDistinct(sequences));
  // Before the calls, which may take effect though they fail.
  for (const Cut& cut : cuts) {
    CutRecord(cut.sequence->record_, cut.lengths);
    Mend(cut.sequence->record_);
  }
  return core_->InGroups(sequences.size(), options, [&](size_t first, size_t size) {
    const DecoderCore::Sequences group = std::span(sequences).subspan(first, size);
    return core_->Run(group, options, [&] { return core_->SendLengths(group, options); });
  });
}

absl::Status Decoder::Step(const std::vector<TrackedSequence*>& sequences,
                           const std::function<absl::Status()>& work) const {
  MLA_RETURN_IF_ERROR(core_->CheckAreOurs(sequences));
  MLA_RETURN_IF_ERROR(DecoderCore::CheckDistinct(sequences));
  std::vector<Cut> entry;
  std::vector<std::string> ids;
  std::vector<bool> were_lost;
  for (TrackedSequence* sequence : sequences) {
    entry.push_back({sequence, sequence->lengths()});
    ids.push_back(sequence->id());
    were_lost.push_back(sequence->lost());
  }
  absl::Cleanup undo = [&] {
    std::vector<TrackedSequence*> undone;
    for (size_t i = 0; i < entry.size(); ++i) {
      TrackedSequence& sequence = *entry[i].sequence;
      if (sequence.core_ != core_ || sequence.id() != ids[i]) continue;  // The work replaced it.
      CutRecord(sequence.record_, entry[i].lengths);
      if (!were_lost[i]) Mend(sequence.record_);
      // A reader cannot tell whether its writer's step failed too, and so which epoch is next.
      if (sequence.is_reader()) sequence.Detach();
      undone.push_back(&sequence);
    }
    core_->FreeUnrecordedRows(undone);
  };
  absl::Status outcome = work();
  if (outcome.ok()) std::move(undo).Cancel();
  return outcome;
}

absl::Status Decoder::Keep(const std::vector<Path>& paths, const std::vector<uint32_t>& layers,
                           const CallOptions& options) const {
  MLA_ASSIGN_OR_RETURN(const std::vector<uint32_t> chosen, core_->ChooseLayers(layers));
  MLA_RETURN_IF_ERROR(CheckRange("the number of paths", std::ssize(paths), 0,
                                 core_->client.limits().max_items(), "max_items"));
  MLA_ASSIGN_OR_RETURN(const auto sequences, core_->Gather(paths, [&](const Path& path) {
    return CheckPath(path, chosen);
  }));
  MLA_RETURN_IF_ERROR(DecoderCore::CheckDistinct(sequences));
  if (std::ranges::any_of(sequences, LacksRows)) return DecoderCore::CheckNoneIsLost(sequences);
  std::vector<Cut> kept;
  kept.reserve(paths.size());
  for (const Path& path : paths) kept.push_back({path.sequence, KeptLengths(path, chosen)});
  const auto is_only_a_cut = [&](const Path& path) {
    return IsInPlace(path) && !RepeatsKeep(path, chosen);
  };
  if (std::ranges::all_of(paths, is_only_a_cut)) return Truncate(kept, options);

  v1::KeepPathsRequest request;
  request.mutable_layers()->Add(chosen.begin(), chosen.end());
  std::vector<Record*> first_tried;
  for (size_t i = 0; i < paths.size(); ++i) {
    const Path& path = paths[i];
    Record& record = path.sequence->record_;
    // The server tells a repeat by its revision, and does not move the rows twice.
    if (!RepeatsKeep(path, chosen)) {
      record.unconfirmed_keep = {++record.revision, path.position, path.tokens, chosen,
                                 kept[i].lengths};
      first_tried.push_back(&record);
    }
    v1::KeepPathItem& item = *request.add_items();
    DecoderCore::Stamp(item, *path.sequence);
    item.set_epoch(record.epoch + 1);
    item.set_position(path.position);
    item.mutable_path()->Add(path.tokens.begin(), path.tokens.end());
  }
  bool may_have_moved = false;
  absl::Status result = core_->Run(sequences, options, [&] {
    absl::Status outcome = core_->client.KeepPaths(request, options);
    may_have_moved = may_have_moved || !WasRefused(outcome);
    return outcome;
  });
  if (!result.ok() && !may_have_moved) {
    for (Record* record : first_tried) record->unconfirmed_keep.reset();
    return result;
  }

  for (size_t i = 0; i < paths.size(); ++i) {
    Record& record = paths[i].sequence->record_;
    ++record.epoch;
    for (const uint32_t layer : chosen) record.Cut(layer, paths[i].position);
    if (!result.ok()) continue;
    record.unconfirmed_keep.reset();
    record.lengths = kept[i].lengths;
  }
  result.ok() ? DecoderCore::Acknowledge(sequences) : DecoderCore::DisownRows(sequences);
  return result;
}

}  // namespace mla
