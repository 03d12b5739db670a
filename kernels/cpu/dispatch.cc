// Chooses the kernel set that the processor can run.
#include <initializer_list>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/cpu_device.h"

#ifdef __x86_64__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace mla::cpu {
namespace {

#ifdef __x86_64__

absl::Status Require(std::initializer_list<std::pair<const char*, bool>> features) {
  for (const auto& [name, present] : features) {
    if (!present) return absl::UnavailableError(absl::StrCat("this processor lacks ", name));
  }
  return absl::OkStatus();
}

// The builtin also checks that the operating system saves the feature's registers.
#define MLA_FEATURE(name) {name, __builtin_cpu_supports(name) != 0}

absl::Status EnableAvx2() {
  return Require({MLA_FEATURE("avx2"), MLA_FEATURE("fma"), MLA_FEATURE("f16c")});
}

absl::Status EnableAvx512() {
  MLA_RETURN_IF_ERROR(EnableAvx2());
  return Require({MLA_FEATURE("avx512f"), MLA_FEATURE("avx512bw"), MLA_FEATURE("avx512dq"),
                  MLA_FEATURE("avx512vl")});
}

absl::Status EnableAvx512Bf16() {
  MLA_RETURN_IF_ERROR(EnableAvx512());
  return Require({MLA_FEATURE("avx512bf16"), MLA_FEATURE("avx512vbmi")});
}

absl::Status EnableAmx() {
  MLA_RETURN_IF_ERROR(EnableAvx512Bf16());
  MLA_RETURN_IF_ERROR(Require({MLA_FEATURE("amx-tile"), MLA_FEATURE("amx-bf16")}));
  // Linux kills a process that touches the tile registers without having asked for them.
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) {
    return absl::UnavailableError("the operating system refuses the use of AMX tiles");
  }
  return absl::OkStatus();
}

#endif

struct Choice {
  const KernelSet* kernels;
  absl::Status (*enable)();
};

constexpr Choice kChoices[] = {
#ifdef __x86_64__
    {&kAmx, EnableAmx},           {&kAvx512Bf16, EnableAvx512Bf16},
    {&kAvx512, EnableAvx512},     {&kAvx2, EnableAvx2},
#endif
    {&kPortable, absl::OkStatus},
};

}  // namespace

std::vector<std::string> KernelSets() {
  std::vector<std::string> names;
  for (const Choice& choice : kChoices) names.emplace_back(choice.kernels->name);
  return names;
}

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceOptions& options) {
  MLA_RETURN_IF_ERROR(CheckDeviceIndex(options, 1));
  const bool named = !options.kernels.empty();
  for (const auto& [kernels, enable] : kChoices) {
    if (named && options.kernels != kernels->name) continue;
    const absl::Status status = enable();
    if (status.ok()) return OpenDeviceWith(*kernels, options.cpu_threads);
    if (named) {
      return absl::UnavailableError(
          absl::StrCat("the ", kernels->name, " kernels cannot run: ", status.message()));
    }
  }
  return absl::InvalidArgumentError(absl::StrCat("kernels is \"", absl::CHexEscape(options.kernels),
                                                 "\", expected one of ",
                                                 absl::StrJoin(KernelSets(), ", ")));
}

}  // namespace mla::cpu
