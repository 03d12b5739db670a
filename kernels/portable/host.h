// Runs portable kernels on the host.
#pragma once

#include "kernels/portable/block.h"

namespace mla::portable {

struct HostBlock {
  int32_t number;

  int32_t index() const { return number; }
  static int32_t thread() { return 0; }
  static int32_t threads() { return 1; }
  static void Meet() {}
};

template <typename Kernel>
void RunOnHost(int32_t block, const typename Kernel::Args& args) {
  typename Kernel::Notes notes;
  Kernel::Run(HostBlock{block}, args, notes);
}

}  // namespace mla::portable
