// Kernels that each run one sm90 primitive, from plain arrays to plain arrays in device memory.
#pragma once

#include <cstdint>

#include "kernels/device.h"

namespace mla::sm90::test {

enum class Type { kBf16, kF16, kE4m3 };

// Each launches on `stream`, and returns whether it could.

// in: A[64], then B[columns], as lines of 128 bytes. out: float [64][columns] of A * B^T.
bool MultiplyLines(Stream stream, Type type, int columns, bool a_in_registers, const uint8_t* in,
                   uint8_t* out);

// in: weights [64] as lines of 128 bytes, then values [64][columns]. out: float [64][columns].
// There are 256 columns, or in 16 bits 128.
bool MultiplyValues(Stream stream, Type type, int columns, const uint8_t* in, uint8_t* out);

inline constexpr int kProbeThreads = 128;

// For each thread. in: 16 bytes of fp8 codes. out: the wide kernel's 16 f16, then the narrow
// kernel's bf16 for the first four.
bool WidenFp8(Stream stream, const uint8_t* in, uint8_t* out);

// For each thread. in: a group's 16 bytes of fp4 codes, as words its scale and the row's largest,
// and 8 spare bytes. out: the wide kernel's 32 f16, the narrow kernel's 8 bf16 for the first word,
// the row's scale as a float, and 12 spare bytes.
bool WidenMxfp4(Stream stream, const uint8_t* in, uint8_t* out);

// For each thread. in: four floats. out: four fp8, two bf16 and two f16 of the first ones, and the
// larger magnitudes of the two bf16 pairs.
bool Round(Stream stream, const uint8_t* in, uint8_t* out);

// The two blocks of a cluster each fetch one slab for both: bytes 384 to 639 of the fp8 rows in
// slots 3 to 66. out: [block][slab][row][128], with the swizzle undone.
bool CopySlabsToPair(Stream stream, const uint8_t* in, uint8_t* out);

}  // namespace mla::sm90::test
