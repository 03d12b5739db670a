// How much memory the process has, as each kind of limit counts it.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <limits>
#include <string>

namespace mla {

struct MemoryUsage {
  static MemoryUsage Now() { return Of("self"); }

  // `process` is a name in /proc.
  static MemoryUsage Of(const std::string& process) {
    int64_t mapped = 0, resident = 0, data = 0, other = 0;
    std::ifstream("/proc/" + process + "/statm") >> mapped >> resident >> other >> other >> other >>
        data;
    const int64_t page_bytes = sysconf(_SC_PAGESIZE);
    return {mapped * page_bytes, resident * page_bytes, data * page_bytes};
  }

  // What RLIMIT_AS and RLIMIT_DATA now allow beyond this usage. Huge if neither is set.
  int64_t MappableBytes() const {
    const auto limit_of = [](auto resource) {
      rlimit limit = {};
      getrlimit(resource, &limit);
      return static_cast<int64_t>(
          std::min<rlim_t>(limit.rlim_cur, std::numeric_limits<int64_t>::max()));
    };
    return std::min(limit_of(RLIMIT_AS) - mapped_bytes, limit_of(RLIMIT_DATA) - data_bytes);
  }

  int64_t mapped_bytes = 0;
  int64_t resident_bytes = 0;
  int64_t data_bytes = 0;  // Mapped, private and writable.
};

}  // namespace mla
