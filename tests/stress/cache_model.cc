#include "tests/stress/cache_model.h"

#include <algorithm>

namespace mla::stress {
namespace {

bool RepeatsPath(const ModelSequence& sequence, const Access& access) {
  return std::ranges::all_of(access.path->layers, [&](uint32_t layer) {
    return sequence.kept_path[layer] && sequence.revisions[layer] == access.revision;
  });
}

Rows AfterPath(const Rows& rows, const Path& path) {
  Rows kept(rows.begin(), rows.begin() + std::min<int64_t>(std::ssize(rows), path.position));
  for (const uint32_t token : path.tokens) {
    if (path.position + token < rows.size()) kept.push_back(rows[path.position + token]);
  }
  return kept;
}

Code PredictPath(const ModelSequence& sequence, const Access& access) {
  const Path& path = *access.path;
  bool whole = false;
  for (const uint32_t layer : path.layers) {
    if (access.revision <= sequence.revisions[layer]) return Code::kAborted;
    whole |= AfterPath(sequence.layers[layer], path).size() == path.position + path.tokens.size();
  }
  return whole ? Code::kOk : Code::kOutOfRange;
}

}  // namespace

uint32_t ModelSequence::Longest() const {
  return std::ranges::max_element(layers, {}, &Rows::size)->size();
}

uint32_t ModelSequence::Shortest() const {
  return std::ranges::min_element(layers, {}, &Rows::size)->size();
}

uint32_t ModelSequence::PagesWithRows(uint32_t page_tokens) const {
  return (Longest() + page_tokens - 1) / page_tokens;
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
    if (access.path && !RepeatsPath(sequence, access)) {
      if (const Code code = PredictPath(sequence, access); code != Code::kOk) return code;
    }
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
    const ModelSequence& sequence = sequences.at(access.id);
    if (access.path) return sequence.may_share;
    if (access.rows.empty()) return false;
    const uint32_t room = sequence.Pages(page_tokens) * page_tokens;
    return sequence.may_share || *access.position + access.rows.size() > room;
  });
}

void CacheModel::Apply(const Effect& effect) {
  for (const Access& access : effect) {
    ModelSequence& sequence = sequences.at(access.id);
    const auto earlier_revisions = sequence.revisions;
    const auto accept = [&](uint32_t layer, uint32_t position) -> Rows& {
      sequence.as_saved = false;
      if (sequence.saved_rows) sequence.saved_rows = std::min(*sequence.saved_rows, position);
      sequence.revisions[layer] = access.revision;
      sequence.epochs[layer] = std::max(sequence.epochs[layer], access.epoch);
      sequence.kept_path[layer] = access.path.has_value();
      return sequence.layers[layer];
    };
    if (access.position) {
      Rows& rows = accept(access.layer, *access.position);
      rows.resize(*access.position);
      rows.insert(rows.end(), access.rows.begin(), access.rows.end());
    }
    for (int layer = 0; access.cut && layer < ModelSequence::kLayers; ++layer) {
      Rows& rows = accept(layer, (*access.cut)[layer]);
      sequence.may_repeat &= access.revision <= std::ranges::max(earlier_revisions);
      rows.resize(std::min<size_t>(rows.size(), (*access.cut)[layer]));
    }
    if (access.path && !RepeatsPath(sequence, access)) {
      for (const uint32_t layer : access.path->layers) {
        Rows& rows = accept(layer, access.path->position);
        rows = AfterPath(rows, *access.path);
      }
    }
    if (access.owner == 0 && sequence.revisions != earlier_revisions) sequence.owner = 0;
    if (access.heir) sequence.owner = *access.heir;
  }
}

std::vector<CacheModel> CacheModel::Outcomes(const std::vector<Effect>& calls) const {
  std::vector<CacheModel> outcomes = {*this};
  for (const Effect& effect : calls) {
    for (size_t i = 0, before = outcomes.size(); i < before; ++i) {
      if (outcomes[i].Predict(effect) != Code::kOk) continue;
      outcomes.push_back(outcomes[i]);
      outcomes.back().Apply(effect);
    }
  }
  return outcomes;
}

}  // namespace mla::stress
