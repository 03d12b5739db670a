// The subcommands of mla-stress. Each starts its own servers and prints its figures.
#pragma once

#include <cstdint>
#include <string>

namespace mla::stress {

struct ModelOptions {
  int64_t operations = 20'000;
  int callers = 8;
  uint64_t seed = 1;
};
void RunModel(const ModelOptions& options);
void RunRestarts(const ModelOptions& options);

struct MemoryOptions {
  int callers = 32;
  int connections = 8;
  int volleys = 3;
  int64_t queue_mib = 1024;
  int64_t receive_mib = 1024;
  int rpc_threads = 2;
  std::string only;  // Part of a case's name.
};
void RunMemory(const MemoryOptions& options);

struct LimitsOptions {
  double prompt_seconds = 1;
};
void RunLimits(const LimitsOptions& options);

struct ScalingOptions {
  int rows = 8192;
  int sequences = 1000;
  int repeats = 3;
};
void RunScaling(const ScalingOptions& options);

struct OverloadOptions {
  double seconds = 3;
  int rounds = 3;
  double load = 2;  // Times the capacity.
  double deadline_ms = 100;
  double least_share = 0;  // Unless it is set: 0.9, or 0.8 for small calls.
  bool by_device_time = false;
  bool small_calls = false;
};
void RunOverload(const OverloadOptions& options);

struct StarvationOptions {
  double seconds = 5;
  double most_ms = 100;
};
void RunStarvation(const StarvationOptions& options);

struct SoakOptions {
  double minutes = 20;
  int callers = 8;
  double rate = 500;  // Operations a second, of all callers together.
  bool judge_latency = true;
};
void RunSoak(const SoakOptions& options);

}  // namespace mla::stress
