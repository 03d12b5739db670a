// The wide kernel sets, built from their own sources against this folder's immintrin.h.
#pragma once

#include <array>

#include "kernels/cpu/kernel_set.h"

namespace mla::cpu {

extern const KernelSet kEmulatedAvx512;
extern const KernelSet kEmulatedAvx512Bf16;
extern const KernelSet kEmulatedAmx;

inline constexpr std::array kEmulatedSets = {&kEmulatedAvx512, &kEmulatedAvx512Bf16, &kEmulatedAmx};

}  // namespace mla::cpu
