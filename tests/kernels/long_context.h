// Problems of very many rows in little memory: the page table lists the same pages again and again.
#pragma once

#include <cstdint>

#include "tests/kernels/problem.h"

namespace mla::test {

// A sink at row 0, and then about `rows` rows that share a mean and each weigh about 2^-24 of it.
// A float32 sum that begins with the sink loses them. One split, with float32 outputs.
Problem SinkProblem(KvFormat format, int32_t heads, int32_t rows);

// The most that such a problem may be off by: what one lap can lose, and as much again for the
// kernel's own rounding. With the rounding of a bf16 output, that is well inside the default bound.
inline constexpr double kSinkBound = 2 * kLapRows * 0x1p-24;

// Three laps of different rows. From one to the next, the scores of some heads rise, and those of
// others fall. Of two query tokens, the first stops in the second lap.
Problem UnevenLapsProblem(KvFormat format, int32_t heads_per_token);

}  // namespace mla::test
