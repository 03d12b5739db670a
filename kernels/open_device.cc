#include "kernels/open_device.h"

#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/hip/open.h"

namespace mla {
namespace {

using Opened = absl::StatusOr<std::unique_ptr<Device>>;

struct Entry {
  const char* name;
  Opened (*open)(const DeviceOptions&);
  bool automatic;  // Whether "auto" may choose it.
};

// In the order that "auto" tries them.
constexpr std::array kBackends = {
    Entry{"hip", hip::OpenDevice, true},
    Entry{"cuda", sm90::OpenDevice, true},
    Entry{"cpu", cpu::OpenDevice, true},
    Entry{"gfx950-sim", hip::OpenSimulator, false},
};

}  // namespace

Opened OpenDevice(const DeviceOptions& options) {
  const bool automatic = options.backend == "auto";
  const auto write_name = [](std::string* out, const Entry& entry) { out->append(entry.name); };
  Opened device = absl::InvalidArgumentError(
      absl::StrCat("backend is \"", absl::CHexEscape(options.backend), "\", expected one of auto, ",
                   absl::StrJoin(kBackends, ", ", write_name)));
  for (const Entry& entry : kBackends) {
    if (automatic ? !entry.automatic : options.backend != entry.name) continue;
    device = entry.open(options);
    if (device.ok() || !automatic) break;
    if (options.on_skip) options.on_skip(entry.name, device.status());
  }
  return device;
}

}  // namespace mla
