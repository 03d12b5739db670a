// What the model's two commands share: rounds on servers of several shapes, and the report.
#pragma once

#include <deque>
#include <functional>
#include <span>

#include "tests/stress/commands.h"
#include "tests/stress/random_caller.h"

namespace mla::stress {

struct Round {
  CacheShape shape;
  double share;  // Of all operations.
};

// Names in a Tally, by their common start. Each must have happened, or the run has not shown what
// it claims to.
using Coverage = std::map<std::string, std::vector<std::string>>;

// Makes at least that many operations, and returns how many.
using RoundRunner = std::function<int64_t(const CacheShape& shape, int64_t operations,
                                          uint64_t first_seed, Tally& total)>;

void RunRounds(const ModelOptions& options, std::span<const Round> rounds, const Coverage& coverage,
               const RoundRunner& run);

void AddTallies(const std::deque<RandomCaller>& callers, Tally& total);

}  // namespace mla::stress
