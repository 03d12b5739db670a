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
  kMfmaBf16Large,
  kMfmaFp8,
  kMfmaLong,    // Parameters: format of A, format of B.
  kMfmaScaled,  // Format of A, format of B, scale byte of A, scale byte of B.
  kSwap,        // Distance.
  kShuffle,
  kDpp,  // Control.
  kFp4ToFloats,
  kFp4ToBf16,
  kFp8ToFloats,
  kFp8ToBf16,
  kPackFp8,
  kPackBf16,
  kSubtractHalves,
  kExp2,
  kLog2,
  kReciprocal,
  kLdsLoadTransposed,  // Bits of an element.
  kLoadToLds,          // Bytes a lane, lanes, immediate offset.
  kBufferLoadToLds,    // Bytes a lane, lanes, immediate offset.
};

struct Probe {
  const char* name;
  Primitive primitive;
  bool used;  // Whether a serving kernel relies on it.
  int parameters[4];
};

inline constexpr Probe kProbes[] = {
    {"v_mfma_f32_16x16x32_bf16", Primitive::kMfmaBf16, true},
    {"v_mfma_f32_32x32x16_bf16", Primitive::kMfmaBf16Large, false},
    {"v_mfma_f32_16x16x32_fp8_fp8", Primitive::kMfmaFp8, true},
    {"v_mfma_f32_16x16x128_f8f6f4 fmt_a=0 fmt_b=0", Primitive::kMfmaLong, true, {0, 0}},
    {"v_mfma_f32_16x16x128_f8f6f4 fmt_a=4 fmt_b=0", Primitive::kMfmaLong, false, {4, 0}},
#define MLA_SCALED(used, fmt_a, fmt_b, sel_a, sel_b)                                    \
  {                                                                                     \
    "v_mfma_scale_f32_16x16x128_f8f6f4 fmt_a=" #fmt_a " fmt_b=" #fmt_b " sel_a=" #sel_a \
    " sel_b=" #sel_b,                                                                   \
        Primitive::kMfmaScaled, used, {                                                 \
      fmt_a, fmt_b, sel_a, sel_b                                                        \
    }                                                                                   \
  }
    MLA_SCALED(true, 4, 0, 0, 0),
    MLA_SCALED(true, 4, 4, 0, 0),
    MLA_SCALED(false, 0, 0, 0, 0),
    MLA_SCALED(false, 0, 0, 1, 2),
    MLA_SCALED(false, 4, 0, 3, 1),
    MLA_SCALED(false, 0, 4, 2, 3),
    MLA_SCALED(false, 4, 4, 1, 0),
#undef MLA_SCALED
    {"v_permlane16_swap_b32", Primitive::kSwap, true, {16}},
    {"v_permlane32_swap_b32", Primitive::kSwap, true, {32}},
    {"ds_bpermute_b32", Primitive::kShuffle, true},
    {"v_mov_b32_dpp ctrl=78", Primitive::kDpp, false, {78}},
    {"v_mov_b32_dpp ctrl=177", Primitive::kDpp, false, {177}},
    {"v_mov_b32_dpp ctrl=257", Primitive::kDpp, false, {257}},
    {"v_mov_b32_dpp ctrl=273", Primitive::kDpp, false, {273}},
    {"v_mov_b32_dpp ctrl=292", Primitive::kDpp, false, {292}},
    {"v_mov_b32_dpp ctrl=296", Primitive::kDpp, false, {296}},
    {"v_mov_b32_dpp ctrl=320", Primitive::kDpp, false, {320}},
    {"v_mov_b32_dpp ctrl=321", Primitive::kDpp, false, {321}},
    {"v_mov_b32_dpp ctrl=339", Primitive::kDpp, false, {339}},
    {"v_cvt_scalef32_pk_f32_fp4", Primitive::kFp4ToFloats, false},
    {"v_cvt_scalef32_pk_bf16_fp4", Primitive::kFp4ToBf16, true},
    {"v_cvt_scalef32_pk_f32_fp8", Primitive::kFp8ToFloats, true},
    {"v_cvt_scalef32_pk_bf16_fp8", Primitive::kFp8ToBf16, true},
    {"v_cvt_pk_fp8_f32", Primitive::kPackFp8, true},
    {"v_cvt_pk_bf16_f32", Primitive::kPackBf16, true},
    {"v_pk_sub_u16 clamp", Primitive::kSubtractHalves, true},
    {"v_exp_f32", Primitive::kExp2, true},
    {"v_log_f32", Primitive::kLog2, true},
    {"v_rcp_f32", Primitive::kReciprocal, true},
    {"ds_read_b64_tr_b16", Primitive::kLdsLoadTransposed, true, {16}},
    {"ds_read_b64_tr_b8", Primitive::kLdsLoadTransposed, true, {8}},
    {"ds_read_b64_tr_b4", Primitive::kLdsLoadTransposed, false, {4}},
    {"global_load_lds_dwordx4 imm=0", Primitive::kLoadToLds, true, {16, 64, 0}},
    {"global_load_lds_dwordx4 imm=48", Primitive::kLoadToLds, false, {16, 64, 48}},
    {"global_load_lds_dwordx4 lanes=32", Primitive::kLoadToLds, true, {16, 32, 0}},
    {"global_load_lds_dword lanes=16", Primitive::kLoadToLds, true, {4, 16, 0}},
    {"global_load_lds_ubyte", Primitive::kLoadToLds, true, {1, 64, 0}},
    {"buffer_load_dwordx4_lds imm=0", Primitive::kBufferLoadToLds, false, {16, 64, 0}},
    {"buffer_load_dwordx4_lds imm=48", Primitive::kBufferLoadToLds, false, {16, 64, 48}},
};

inline constexpr int kProbeCount = sizeof(kProbes) / sizeof(kProbes[0]);

inline constexpr int kProbeImageBytes = 2048;
// The image lies at the end of the largest LDS, since the kernels rely on reaching all of it.
inline constexpr int kProbeLdsBytes = kLdsBytes;
inline constexpr int kProbeLdsBase = 32;       // Where in the image a load into LDS points.
inline constexpr int kProbeBufferBytes = 768;  // The range of the buffer load.

// A primitive takes as much of each operand as it needs, from the start.
struct alignas(16) ProbeLane {
  uint32_t a[8];
  uint32_t b[8];
  uint32_t c[16];
  uint32_t scale_a;
  uint32_t scale_b;
};

struct alignas(16) ProbeData {
  ProbeLane lanes[kLanes];
  uint8_t image[kProbeImageBytes];  // What a transposing read or a load into LDS reads.
  // Each lane's result, padded with zeros. A load into LDS returns 32 bytes a lane of the LDS
  // image, which starts as 0xff.
  uint32_t results[kLanes][16];
};

struct ProbeArgs {
  ProbeData* data;
  int32_t probe;  // An index into kProbes.
};

}  // namespace mla::gfx950
