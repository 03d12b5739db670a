// The probe kernel's interface: it runs one primitive on one wave, so that the hardware, the model
// and recorded vectors can be compared.
#pragma once

#include <stdint.h>

#include "kernels/hip/gfx950/shape.h"

namespace mla::gfx950 {

// The element types of the 16x16x128 matrix instruction, by their numbers in its encoding.
inline constexpr int kE4m3 = 0;
inline constexpr int kE2m1 = 4;

enum class Primitive {
  kMfmaBf16,
  kMfmaF16,
  kMfmaFp8,
  kMfmaLong,    // Parameters: format of A, format of B.
  kMfmaScaled,  // Likewise.
  kSwap,        // Distance.
  kShuffle,
  kFp4ToBf16,
  kFp4ToF16,
  kFp8ToFloats,
  kFp8ToBf16,
  kFp8ToF16,
  kPackFp8,
  kPackF16,
  kPackBf16,
  kPickBytes,
  kExp2,
  kLog2,
  kReciprocal,
  kLdsLoadTransposed,  // Bits of an element.
  kLoadToLds,          // Bytes a lane, lanes.
  kLoadToLdsFromBase,  // Likewise.
};

struct Probe {
  const char* name;
  Primitive primitive;
  int parameters[2];
};

// Every primitive that the kernels use.
inline constexpr Probe kProbes[] = {
    {"v_mfma_f32_16x16x32_bf16", Primitive::kMfmaBf16},
    {"v_mfma_f32_16x16x32_f16", Primitive::kMfmaF16},
    {"v_mfma_f32_16x16x32_fp8_fp8", Primitive::kMfmaFp8},
    {"v_mfma_f32_16x16x128_f8f6f4 fmt_a=0 fmt_b=0", Primitive::kMfmaLong, {0, 0}},
    {"v_mfma_scale_f32_16x16x128_f8f6f4 fmt_a=4 fmt_b=0", Primitive::kMfmaScaled, {4, 0}},
    {"v_permlane16_swap_b32", Primitive::kSwap, {16}},
    {"v_permlane32_swap_b32", Primitive::kSwap, {32}},
    {"ds_bpermute_b32", Primitive::kShuffle},
    {"v_cvt_scalef32_pk_bf16_fp4", Primitive::kFp4ToBf16},
    {"v_cvt_scalef32_pk_f16_fp4", Primitive::kFp4ToF16},
    {"v_cvt_scalef32_pk_f32_fp8", Primitive::kFp8ToFloats},
    {"v_cvt_scalef32_pk_bf16_fp8", Primitive::kFp8ToBf16},
    {"v_cvt_scalef32_pk_f16_fp8", Primitive::kFp8ToF16},
    {"v_cvt_pk_f16_f32", Primitive::kPackF16},
    {"v_cvt_pk_fp8_f32", Primitive::kPackFp8},
    {"v_cvt_pk_bf16_f32", Primitive::kPackBf16},
    {"v_perm_b32", Primitive::kPickBytes},
    {"v_exp_f32", Primitive::kExp2},
    {"v_log_f32", Primitive::kLog2},
    {"v_rcp_f32", Primitive::kReciprocal},
    {"ds_read_b64_tr_b16", Primitive::kLdsLoadTransposed, {16}},
    {"ds_read_b64_tr_b8", Primitive::kLdsLoadTransposed, {8}},
    {"global_load_lds_dwordx4", Primitive::kLoadToLds, {16, 64}},
    {"global_load_lds_dwordx4 lanes=32", Primitive::kLoadToLds, {16, 32}},
    {"global_load_lds_dword lanes=16", Primitive::kLoadToLds, {4, 16}},
    {"global_load_lds_dword", Primitive::kLoadToLds, {4, 64}},
    {"global_load_lds_dwordx4 with a scalar base", Primitive::kLoadToLdsFromBase, {16, 64}},
};

inline constexpr int kProbeCount = sizeof(kProbes) / sizeof(kProbes[0]);

inline constexpr int kProbeResultWords = 8;
inline constexpr int kProbeImageBytes = 2048;
// The image lies at the end of the largest LDS, since the kernels rely on reaching all of it.
inline constexpr int kProbeLdsBytes = kLdsBytes;
inline constexpr int kProbeLdsBase = 32;  // Where in the image a load into LDS points.

// A primitive takes as much of each operand as it needs, from the start.
struct alignas(16) ProbeLane {
  uint32_t a[8];
  uint32_t b[8];
  uint32_t c[4];
  uint32_t scale_a;
  uint32_t scale_b;
};

struct alignas(16) ProbeData {
  ProbeLane lanes[kLanes];
  uint8_t image[kProbeImageBytes];  // What a transposing read or a load into LDS reads.
  // Each lane's result, padded with zeros. A load into LDS returns 32 bytes a lane of the LDS
  // image, which starts as 0xff.
  uint32_t results[kLanes][kProbeResultWords];
};

struct ProbeArgs {
  ProbeData* data;
  int32_t probe;  // An index into kProbes.
};

}  // namespace mla::gfx950
