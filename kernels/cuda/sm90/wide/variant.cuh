// What differs between the wide kernels: the type that their tensor cores multiply.
#pragma once

#include "kernels/cuda/sm90/lane.cuh"
#include "kernels/cuda/sm90/launch.h"
#include "kernels/cuda/sm90/tensor_map.h"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/rows/format.h"

namespace mla::sm90::wide {

inline constexpr int kWarpLines = 16;  // A warp's share of a slab: its queries, or rows to load.
inline constexpr int kSlabBytes = kTileRows * kSlabLineBytes;
static_assert(kWideQueries == kTileRows, "A split's queries are loaded as one more tile");

// wgmma's operands start at register 24, and the last two are reserved. That leaves a value warp
// room for its 128 sums, and a score warp for its 32 scores and 28 steps of the queries.
inline constexpr int kValueRegisters = 160;
inline constexpr int kScoreRegisters = 184;
inline constexpr int kLaunchRegisters = (2 * kValueRegisters + kScoreRegisters) / 3;
inline constexpr int kMaxRegisterSteps = 28;

// Moves what depends on it out of the inner loop's way.
__device__ __forceinline__ bool Seldom(bool condition) {
  return __builtin_expect(condition, false);
}

// A bf16 layout with Arithmetic::kF16 stands for rows and queries that are f16.
template <RowLayout rows, Arithmetic arithmetic>
struct Variant {
  static constexpr RowLayout kRows = rows;
  static constexpr Operand kOperand = arithmetic == Arithmetic::kF16   ? Operand::kF16
                                      : arithmetic == Arithmetic::kFp8 ? Operand::kE4m3
                                                                       : Operand::kBf16;
  static constexpr int kTerms = arithmetic == Arithmetic::kTwoBf16 ? 2 : 1;
  static constexpr bool kF16 = kOperand == Operand::kF16;
  static constexpr bool kFp8 = kOperand == Operand::kE4m3;
  static constexpr bool kCodes = rows.format != KvFormat::kBf16;
  static constexpr bool kWidens = kCodes && kF16;
  // Each group of columns has a scale of any value, and the rotary ones are bf16: see GroupFactors.
  static constexpr bool kGrouped = rows.format == KvFormat::kFlashMla;
  // Queries and weights must be brought into a short range, and rows have scales: 1 if not codes.
  static constexpr bool kScaled = kOperand != Operand::kBf16;

  static constexpr int kValueBytes = kFp8 ? 1 : 2;
  static constexpr int kHalfColumns = rows.value_width / 2;
  static constexpr int kRotaryColumns = rows.key_width - rows.value_width;
  static_assert(kRotaryColumns == 0 || kRotaryColumns == kSlabColumns);
  static_assert(!kFp8 || kHalfColumns == 256, "See TransposeCodes");

  // Tiles pass through a ring of halves. Three tiles would leave no room for the weights, and codes
  // on their way to being widened need the room of one more half.
  // Short rows have room for more, which lets the weights wait until the tensor cores need work.
  static constexpr bool kShort = kHalfColumns == 128;
  static constexpr int kHalvesInUse = kWidens ? 4 : kShort ? 7 : 5;
  // Or that room doubles the ring, so that a tile is widened while the one two before it is still
  // being multiplied. fp8's codes have not landed by then.
  static constexpr bool kWidensEarly = kShort && rows.format == KvFormat::kMxfp4;
  static constexpr int kHalves = kWidensEarly ? 2 * kHalvesInUse : kHalvesInUse;
  // Whether a tile can arrive before the value warps are done with the one two before it.
  static constexpr bool kLoadsAhead = kHalvesInUse > 4;
  static constexpr int kRotaries = kHalvesInUse > 5 ? 4 : 2;
  // Whether page numbers are looked up during the wait for a note's flag, or else after the
  // products have started. Tuned on Hopper cards, like SendStep.
  static constexpr bool kLooksUpEarly =
      kWidens && !kGrouped && !(kShort && rows.format == KvFormat::kFp8);
  // A half's codes and the rotary ones, for both halves: that stride is free of bank conflicts.
  static constexpr int kStageLineBytes =
      DataBytes(kGrouped ? DType::kFp8 : ToDType(rows.format), kHalfColumns + kSlabColumns);
  // Whether blocks may share their copies. With codes, there are too few bytes for that to pay.
  static constexpr bool kPairs = !kCodes;
  static constexpr Box kBox =
      kWidens ? Box{kStageLineBytes, kWarpLines, false} : Box{kSlabLineBytes, kTileRows, true};

  // A *step* is one matrix instruction's share of k.
  static constexpr int kStepValues = 2 * kChunkBytes / kValueBytes;
  static constexpr int kHalfSteps = kHalfColumns / kStepValues;
  static constexpr int kKeySteps = rows.key_width / kStepValues;
  static constexpr int kWeightSteps = kTileRows / kStepValues;
  static constexpr int kRegisterSteps =
      kKeySteps < kMaxRegisterSteps ? kKeySteps : kMaxRegisterSteps;

  static constexpr Operand KeyOperand(int step) {
    return kGrouped && step >= 2 * kHalfSteps ? Operand::kBf16 : kOperand;
  }

  // Before which step of a tile's scores each value warpgroup gets the last tile's weights. Later
  // hides more of the softmax, but leaves less time to refill the buffer. Widening fp8 has some to
  // spare, and MXFP4 none. Tuned on Hopper cards, with 128 heads.
  static constexpr int SendStep(int half) {
    const auto eighteenths = [half](int first, int second) {
      return kKeySteps * (half == 0 ? first : second) / 18;
    };
    if (!kWidens || kGrouped) return eighteenths(kShort ? 12 : 6, 16);
    if (rows.format == KvFormat::kFp8) return eighteenths(kShort ? 11 : 14, 18);
    return kShort ? eighteenths(12, 18) : eighteenths(2, 16);
  }
};

}  // namespace mla::sm90::wide
