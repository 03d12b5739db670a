// Every portable kernel. Each backend's entry points are generated from this list.
#pragma once

#include "kernels/portable/check_pages.h"
#include "kernels/portable/deal_invariant.h"
#include "kernels/portable/join_results.h"
#include "kernels/portable/keep_best.h"
#include "kernels/portable/plan_step.h"
#include "kernels/portable/score_keys.h"
#include "kernels/portable/tensors.h"

// X(kernel, ...)
#define MLA_PORTABLE_KERNELS(X, ...) \
  X(PlanStep, __VA_ARGS__)           \
  X(DealInvariant, __VA_ARGS__)      \
  X(CompactLists, __VA_ARGS__)       \
  X(CheckPages, __VA_ARGS__)         \
  X(GatherQueries, __VA_ARGS__)      \
  X(ScatterOutputs, __VA_ARGS__)     \
  X(WriteSlots, __VA_ARGS__)         \
  X(JoinResults, __VA_ARGS__)        \
  X(ScoreKeys, __VA_ARGS__)          \
  X(KeepBest, __VA_ARGS__)

namespace mla {

enum class PortableKernel : int32_t {
#define MLA_PORTABLE_ID(kernel, ...) k##kernel,
  MLA_PORTABLE_KERNELS(MLA_PORTABLE_ID)
#undef MLA_PORTABLE_ID
};

namespace portable {

#define MLA_PORTABLE_ID_OF(kernel, ...) \
  constexpr PortableKernel IdOf(const kernel::Args&) { return PortableKernel::k##kernel; }
MLA_PORTABLE_KERNELS(MLA_PORTABLE_ID_OF)
#undef MLA_PORTABLE_ID_OF

// Returns `visit.template operator()<Kernel>()` for the kernel that `id` names.
template <typename Visit>
auto WithKernel(PortableKernel id, const Visit& visit) {
  switch (id) {
#define MLA_PORTABLE_CASE(kernel, ...) \
  case PortableKernel::k##kernel:      \
    return visit.template operator()<kernel>();
    MLA_PORTABLE_KERNELS(MLA_PORTABLE_CASE)
#undef MLA_PORTABLE_CASE
  }
  __builtin_unreachable();
}

}  // namespace portable
}  // namespace mla
