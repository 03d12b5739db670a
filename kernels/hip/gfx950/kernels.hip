// The code object's entry points.
#include "kernels/hip/gfx950/kernels.h"

namespace mla::gfx950 {

#define MLA_ENTRY(name, function, Args, threads, lds_bytes)                      \
  extern "C" __attribute__((global, target("no-load-store-opt"),                 \
                            amdgpu_flat_work_group_size(threads, threads))) void \
  name(const Args args) {                                                        \
    hardware::ReserveLds<lds_bytes>();                                           \
    function(args);                                                              \
  }
#define MLA_ATTENTION_ENTRY(name, ...)                                                     \
  MLA_ENTRY(name, Attend<ShapeOf(Kernel::name)>, AttendArgs, InfoOf(Kernel::name).threads, \
            InfoOf(Kernel::name).lds_bytes)

MLA_GFX950_ATTENTION_KERNELS(MLA_ATTENTION_ENTRY)
MLA_GFX950_OTHER_KERNELS(MLA_ENTRY)

}  // namespace mla::gfx950
