#include "tests/stress/rounds.h"

#include <cmath>

#include "kernels/rows/names.h"

namespace mla::stress {

void AddTallies(const std::deque<RandomCaller>& callers, Tally& total) {
  for (const RandomCaller& caller : callers) {
    for (const auto& [name, count] : caller.tally()) total[name] += count;
  }
}

void RunRounds(const ModelOptions& options, std::span<const Round> rounds, const Coverage& coverage,
               const RoundRunner& run) {
  Tally total;
  int64_t operations = 0;
  uint64_t seed = options.seed * 1'000'000;
  for (const auto& [shape, share] : rounds) {
    const Clock::time_point start = Clock::now();
    const int64_t made =
        run(shape, std::llround(std::ceil(share * static_cast<double>(options.operations))),
            seed += options.callers, total);
    operations += made;
    Print("%-5s pages of %3d, up to %4d rows%s: %d operations in %.1f s", NameOf(shape.format),
          shape.page_tokens, shape.max_length, shape.HasHostTier() ? ", a host tier" : "", made,
          SecondsSince(start));
  }
  int64_t calls = 0;
  for (const auto& [name, count] : total) {
    Print("%10d  %s", count, name);
    if (name.ends_with(" sent")) calls += count;
  }
  for (const auto& [prefix, names] : coverage) {
    for (const std::string& name : names) {
      Promise(total[prefix + name] > 0, absl::StrCat("this never happened: ", prefix, name));
    }
  }
  Print("%d operations by %d callers, in %d calls, agreed with the model (seed %d)", operations,
        options.callers, calls, options.seed);
}

}  // namespace mla::stress
