// The subcommands of mla-stress. Each starts its own servers and prints its figures.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace mla::stress {

struct ModelOptions {
  int64_t operations = 20'000;
  int callers = 8;
  uint64_t seed = 1;
};
void RunModel(const ModelOptions& options);

struct SoakOptions {
  double minutes = 20;
  int callers = 8;
  double rate = 500;  // Operations a second, of all callers together.
  bool judge_latency = true;
};
void RunSoak(const SoakOptions& options);

}  // namespace mla::stress
