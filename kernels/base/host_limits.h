// What the machine, and the container that we may be in, let this process use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>

namespace mla {

struct HostLimits {
  int64_t cores = std::numeric_limits<int64_t>::max();
  int64_t memory_bytes = std::numeric_limits<int64_t>::max();
};

// The tightest limits of this process's control groups (version 1 or 2) and their ancestors, from
// the `proc` and `sys` under `root`. A quota of a fraction of a core is rounded up.
HostLimits CgroupLimits(const std::filesystem::path& root);

// CgroupLimits, narrowed by the calling thread's affinity mask and the physical memory.
HostLimits ProcessLimits();

std::string ProcessorName();

// Whether Linux moves pages between memory nodes of its own accord, by the `proc` under `root`.
bool NumaBalancingIsOn(const std::filesystem::path& root);

}  // namespace mla
