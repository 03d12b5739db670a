// What one caller's sequences must hold, by the rules of docs/api.md.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/stress/harness.h"
#include "tests/stress/row_pool.h"

namespace mla::stress {

struct ModelSequence {
  static constexpr int kLayers = 2;

  uint32_t Longest() const;
  uint32_t Shortest() const;
  uint32_t PagesWithRows(uint32_t page_tokens) const;
  uint32_t Pages(uint32_t page_tokens) const;
  bool Admits(uint64_t caller) const { return caller == 0 || caller == owner; }
  // Whether a reply to GetSequence or AttachSequence has these lengths, revision and epoch.
  bool Matches(const auto& reply) const {
    return std::ranges::equal(reply.lengths(), layers, {}, {}, &Rows::size) &&
           reply.revision() == std::ranges::max(revisions) &&
           reply.epoch() == std::ranges::max(epochs);
  }

  std::array<Rows, kLayers> layers;
  std::array<uint64_t, kLayers> revisions = {};
  std::array<uint32_t, kLayers> epochs = {};
  std::array<bool, kLayers> kept_path = {};  // The layer's last change was by KeepPaths.
  uint64_t owner = 0;
  uint32_t reserved_tokens = 0;
  bool may_share = false;  // It has been a fork's parent or child, or may have been found.
  bool has_keys = false;   // Its pages may have been given some.
  // Set once the store must have it: the rows that each layer must keep through a kill.
  std::optional<uint32_t> saved_rows;
  bool as_saved = false;    // It must come back whole.
  bool may_repeat = false;  // A change that was retried may still run a second time.
};

using LayerLengths = std::array<uint32_t, ModelSequence::kLayers>;

struct Path {
  uint32_t position = 0;
  std::vector<uint32_t> tokens;
  std::vector<uint32_t> layers;
};

// What a call asks of one sequence, in one layer unless it says otherwise.
struct Access {
  std::string id;
  uint64_t owner = 0;
  uint32_t layer = 0;
  uint64_t revision = 0;
  uint32_t epoch = 0;
  std::optional<uint32_t> position;  // Set to write `rows` there.
  Rows rows;
  std::optional<LayerLengths> cut;  // Set to truncate every layer.
  std::optional<Path> path;         // Set to keep it.
  std::optional<uint64_t> heir;     // Set to attach to it.
  uint32_t rows_needed = 0;         // In the layer, after any write.

  bool changes() const { return position || cut || path; }
};

// A call makes all its accesses, or none.
using Effect = std::vector<Access>;

struct CacheModel {
  // The status of the call, if the cache has room for it.
  Code Predict(const Effect& effect) const;
  // These two are for a call that is predicted to be OK.
  bool MayNeedPages(const Effect& effect, uint32_t page_tokens) const;
  void Apply(const Effect& effect);
  // What it may have become, if each of these calls in turn has run or not. It is the first itself.
  std::vector<CacheModel> Outcomes(const std::vector<Effect>& calls) const;

  std::map<std::string, ModelSequence> sequences;
};

}  // namespace mla::stress
