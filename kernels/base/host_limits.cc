#include "kernels/base/host_limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

namespace mla {
namespace {

namespace fs = std::filesystem;

// Not positive if the file is missing or sets no limit ("max" or -1).
int64_t ReadNumber(const fs::path& file, int position = 0) {
  std::ifstream stream(file);
  int64_t number = 0;
  for (int i = 0; i <= position; ++i) stream >> number;
  return stream ? number : 0;
}

void ApplyCgroup(const fs::path& group, HostLimits& limits) {
  const auto apply_quota = [&](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) limits.cores = std::min(limits.cores, (quota - 1) / period + 1);
  };
  apply_quota(ReadNumber(group / "cpu.max"), ReadNumber(group / "cpu.max", 1));
  apply_quota(ReadNumber(group / "cpu.cfs_quota_us"), ReadNumber(group / "cpu.cfs_period_us"));
  for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
    const int64_t bytes = ReadNumber(group / file);
    if (bytes > 0) limits.memory_bytes = std::min(limits.memory_bytes, bytes);
  }
}

}  // namespace

HostLimits CgroupLimits(const fs::path& root) {
  HostLimits limits;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // id:controllers:path, with no controllers in version 2.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    fs::path group = root / "sys/fs/cgroup" / fields[1];
    ApplyCgroup(group, limits);
    for (const fs::path& child : fs::path(fields[2]).relative_path()) {
      ApplyCgroup(group /= child, limits);
    }
  }
  return limits;
}

HostLimits ProcessLimits() {
  HostLimits limits = CgroupLimits("/");
  std::array<cpu_set_t, 8> mask;  // One cpu_set_t holds only 1,024 cores.
  const int64_t cores = sched_getaffinity(0, sizeof(mask), mask.data()) == 0
                            ? CPU_COUNT_S(sizeof(mask), mask.data())
                            : sysconf(_SC_NPROCESSORS_ONLN);
  limits.cores = std::clamp<int64_t>(cores, 1, limits.cores);
  limits.memory_bytes =
      std::min<int64_t>(limits.memory_bytes, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return limits;
}

bool NumaBalancingIsOn(const fs::path& root) {
  return ReadNumber(root / "proc/sys/kernel/numa_balancing") > 0;
}

std::string ProcessorName() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) {
      return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
    }
  }
  return "CPU";
}

}  // namespace mla
