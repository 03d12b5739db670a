// Runs the kernels of kernels/portable. They use plain pointers, so the model runs their threads
// and checks their barriers, but not their addresses.
#pragma once

#include "kernels/hip/gfx950/wave.h"
#include "kernels/portable/catalog.h"

namespace mla::gfx950 {

template <int kThreads>
struct PortableBlock {
  static MLA_DEVICE int index() { return WorkgroupIndex(); }
  static MLA_DEVICE int thread() { return ThreadIndex(); }
  static MLA_DEVICE int threads() { return kThreads; }
  static MLA_DEVICE void Meet() {
    SettleOrdinaryLoads();  // Its counter covers stores to global memory too.
    Barrier();
  }
};

template <typename Kernel>
MLA_DEVICE void RunPortable(const typename Kernel::Args& args) {
  using Notes = typename Kernel::Notes;
#ifdef __HIP_DEVICE_COMPILE__
  Notes& notes = *(Notes*)hardware::Lds<uint32_t>(0);
#else
  static thread_local Notes notes;  // A thread of the model runs one workgroup at a time.
#endif
  Kernel::Run(PortableBlock<Kernel::kThreads>(), args, notes);
}

}  // namespace mla::gfx950
