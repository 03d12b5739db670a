#include "tests/stress/cache_model.h"

#include <algorithm>

namespace mla::stress {

uint32_t ModelSequence::Longest() const {
  return std::ranges::max_element(layers, {}, &Rows::size)->size();
}

uint32_t ModelSequence::Shortest() const {
  return std::ranges::min_element(layers, {}, &Rows::size)->size();
}

uint32_t ModelSequence::Pages(uint32_t page_tokens) const {
  return (std::max(Longest(), reserved_tokens) + page_tokens - 1) / page_tokens;
}

Code CacheModel::Predict(const Effect& effect) const {
  for (const Access& access : effect) {
    const auto found = sequences.find(access.id);
    if (found == sequences.end()) return Code::kNotFound;
    const ModelSequence& sequence = found->second;
    if (!sequence.Admits(access.owner)) return Code::kAborted;
    if (access.cut && access.revision < std::ranges::max(sequence.revisions)) return Code::kAborted;
    size_t length = sequence.layers[access.layer].size();
    if (access.position) {
      if (access.revision < sequence.revisions[access.layer]) return Code::kAborted;
      if (*access.position > length) return Code::kFailedPrecondition;
      length = *access.position + access.rows.size();
    }
    if (access.rows_needed > length) return Code::kOutOfRange;
  }
  return Code::kOk;
}

bool CacheModel::MayNeedPages(const Effect& effect, uint32_t page_tokens) const {
  return std::ranges::any_of(effect, [&](const Access& access) {
    if (access.rows.empty()) return false;
    const ModelSequence& sequence = sequences.at(access.id);
    const uint32_t room = sequence.Pages(page_tokens) * page_tokens;
    return sequence.may_share || *access.position + access.rows.size() > room;
  });
}

void CacheModel::Apply(const Effect& effect) {
  for (const Access& access : effect) {
    ModelSequence& sequence = sequences.at(access.id);
    const auto earlier_revisions = sequence.revisions;
    if (access.position) {
      Rows& rows = sequence.layers[access.layer];
      rows.resize(*access.position);
      rows.insert(rows.end(), access.rows.begin(), access.rows.end());
      sequence.revisions[access.layer] = access.revision;
    }
    if (access.cut) {
      for (Rows& rows : sequence.layers) rows.resize(std::min<size_t>(rows.size(), *access.cut));
      sequence.revisions.fill(access.revision);
    }
    if (access.owner == 0 && sequence.revisions != earlier_revisions) sequence.owner = 0;
  }
}

}  // namespace mla::stress
