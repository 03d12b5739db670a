// DecoderCore's checks of a caller's arguments.
#include <algorithm>
#include <numeric>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "decoder_core.h"
#include "failures.h"
#include "vectors.h"

namespace mla {

absl::Status DecoderCore::CheckIsOurs(const TrackedSequence* sequence) const {
  if (sequence != nullptr && sequence->core_.get() == this) return absl::OkStatus();
  if (sequence != nullptr && sequence->is_reader() && !sequence->core_) {
    return sequence->CheckOpen();
  }
  return absl::InvalidArgumentError("sequence is null, released or of another Decoder");
}

absl::Status DecoderCore::CheckAreOurs(Sequences sequences) const {
  std::vector<Decoder::Prefix> items;
  items.reserve(sequences.size());
  for (TrackedSequence* sequence : sequences) items.push_back({sequence});
  return Gather(items, [](const Decoder::Prefix&) { return absl::OkStatus(); }).status();
}

absl::Status DecoderCore::CheckDistinct(Sequences sequences) {
  std::vector sorted(sequences.begin(), sequences.end());
  std::ranges::sort(sorted);
  const auto twice = std::ranges::adjacent_find(sorted);
  if (twice == sorted.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("sequence \"", absl::CEscape((*twice)->id()), "\" appears twice"));
}

Loss DecoderCore::LossOf(const TrackedSequence& sequence) {
  Loss loss = {sequence.id(), sequence.taken_over()};
  if (sequence.record_.good_lengths && sequence.claim_->fate == SequenceClaim::Fate::kHeld) {
    loss.good_lengths = *sequence.record_.good_lengths;
  }
  return loss;
}

absl::Status DecoderCore::CheckNoneIsLost(Sequences sequences) {
  std::vector<Loss> losses;
  for (const TrackedSequence* sequence : sequences) {
    if (!sequence->lost() || std::ranges::count(losses, sequence->id(), &Loss::id) > 0) continue;
    losses.push_back(LossOf(*sequence));
  }
  return losses.empty() ? absl::OkStatus() : SequencesLostError(losses);
}

absl::Status DecoderCore::CheckNotReader(const TrackedSequence& sequence) {
  if (!sequence.is_reader()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "sequence is a reader, which takes only Decode, Step and Release");
}

absl::Status DecoderCore::CheckNoTree(const TrackedSequence& sequence, uint32_t layer) {
  if (sequence.record_.trees[layer].empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("sequence ends with a draft tree in layer ", layer, ", expected ",
                   sequence.is_reader() ? "a new share" : "Keep or Truncate", " first"));
}

absl::Status DecoderCore::CheckLayer(uint32_t layer) const {
  return CheckRange("layer", layer, 0, layers - 1, "the server's layers");
}

size_t DecoderCore::CountIndexLayers(std::span<const uint32_t> chosen) const {
  return std::ranges::count_if(
      chosen, [&](uint32_t layer) { return std::ranges::binary_search(index_layers, layer); });
}

absl::Status DecoderCore::CheckIndexKeys(absl::string_view field, const TensorRef& keys,
                                         std::span<const uint32_t> chosen, size_t rows) const {
  const size_t expected = CountIndexLayers(chosen) * rows;
  if (keys.data.empty() == (expected == 0))
    return CheckVectors(kIndexVectorShape, field, keys, expected);
  return absl::InvalidArgumentError(absl::StrCat(field, " is ", expected == 0 ? "set" : "empty",
                                                 ", but ", expected,
                                                 " of the rows go to the server's index_layers"));
}

absl::Status DecoderCore::CheckRoom(const TrackedSequence& sequence, uint32_t layer,
                                    size_t rows) const {
  return CheckRange("the length with the new rows",
                    static_cast<int64_t>(sequence.lengths()[layer] + rows), 0,
                    client.limits().max_sequence_tokens(), "max_sequence_tokens");
}

absl::StatusOr<std::vector<uint32_t>> DecoderCore::ChooseLayers(
    std::vector<uint32_t> chosen) const {
  std::vector<bool> seen(layers);
  for (const uint32_t layer : chosen) {
    MLA_RETURN_IF_ERROR(CheckLayer(layer));
    if (seen[layer]) {
      return absl::InvalidArgumentError(absl::StrCat("layers has ", layer, " twice"));
    }
    seen[layer] = true;
  }
  if (chosen.empty()) {
    chosen.resize(layers);
    std::iota(chosen.begin(), chosen.end(), 0);
  }
  return chosen;
}

}  // namespace mla
