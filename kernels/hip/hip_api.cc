#include "kernels/hip/hip_api.h"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <cstddef>
#include <filesystem>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace mla::hip {
namespace {

// hipDeviceProp_t changed with ROCm 6, which gave the new call a new symbol and kept the old one.
// So the layout is the symbol's, whatever the header that we were built with says.
struct PropertiesCall {
  const char* symbol;
  size_t architecture_offset;
};
constexpr PropertiesCall kPropertiesCalls[] = {{"hipGetDevicePropertiesR0600", 1160},
                                               {"hipGetDeviceProperties", 396}};
static_assert(offsetof(hipDeviceProp_t, name) == 0);
static_assert(offsetof(hipDeviceProp_t, gcnArchName) == kPropertiesCalls[0].architecture_offset ||
              offsetof(hipDeviceProp_t, gcnArchName) == kPropertiesCalls[1].architecture_offset);

void BindIdentity(void* library, HipApi& api) {
  for (const PropertiesCall& call : kPropertiesCalls) {
    const auto get = reinterpret_cast<hipError_t (*)(void*, int)>(dlsym(library, call.symbol));
    if (get == nullptr) continue;
    api.get_identity = [get, call](GpuIdentity* identity, int device) {
      alignas(16) std::array<char, 4096> properties = {};
      const hipError_t error = get(properties.data(), device);
      *identity = {properties.data(), &properties[call.architecture_offset]};
      return error;
    };
    return;
  }
}

absl::StatusOr<HipApi> Bind(void* library, const std::string& library_name) {
  const auto lacks = [&](const char* symbol) {
    return absl::UnavailableError(absl::StrCat(library_name, " has no ", symbol));
  };
  HipApi api;
#define MLA_BIND(name)                                                   \
  api.name = reinterpret_cast<decltype(&::name)>(dlsym(library, #name)); \
  if (!api.name) return lacks(#name);
  MLA_HIP_FUNCTIONS(MLA_BIND)
#undef MLA_BIND
  BindIdentity(library, api);
  if (!api.get_identity) return lacks("hipGetDeviceProperties");
  return api;
}

}  // namespace

std::vector<std::string> HipLibraries() {
  std::vector<std::string> libraries;
  dl_iterate_phdr(
      [](dl_phdr_info* loaded, size_t /*size*/, void* list) {
        if (std::filesystem::path(loaded->dlpi_name)
                .filename()
                .string()
                .starts_with("libamdhip64")) {
          static_cast<std::vector<std::string>*>(list)->emplace_back(loaded->dlpi_name);
        }
        return 0;
      },
      &libraries);
  libraries.insert(libraries.end(), {"libamdhip64.so.7", "/opt/rocm/lib/libamdhip64.so",
                                     "libamdhip64.so.6", "libamdhip64.so", "libamdhip64.so.5"});
  return libraries;
}

absl::StatusOr<HipApi> LoadHip(const std::vector<std::string>& libraries) {
  std::vector<std::string> reasons;
  for (const std::string& name : libraries) {
    if (void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return Bind(library, name);
    reasons.emplace_back(dlerror());
  }
  return absl::UnavailableError(absl::StrCat("no HIP runtime (", absl::StrJoin(reasons, "; "),
                                             "); an MI355X needs ROCm 7 or later"));
}

HipApi OnGpu(HipApi api, int index) {
  const auto select = api.hipSetDevice;
#define MLA_SELECT_FIRST(name)                                                \
  api.name = [=, call = api.name](auto... arguments) {                        \
    const hipError_t error = select(index);                                   \
    if constexpr (std::is_same_v<decltype(call(arguments...)), hipError_t>) { \
      if (error != hipSuccess) return error;                                  \
    }                                                                         \
    return call(arguments...);                                                \
  };
  MLA_HIP_FUNCTIONS(MLA_SELECT_FIRST)
#undef MLA_SELECT_FIRST
  return api;
}

}  // namespace mla::hip
