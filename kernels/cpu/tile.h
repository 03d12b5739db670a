// The data that the attention loop and the matrix products share. Include inside a target.
//
// `Isa` describes an instruction set:
//   Floats, Words   vectors of floats and of uint32_t, of the same size
//   Element         what the products multiply: float, or uint16_t for bf16
//   kKeyWidth, kValueWidth   of a row; Shaped adds them
//   kTileRows       rows between two updates of the softmax
//   kStripRows      rows scored at a time; divides kTileRows
//   kDepthRows      rows accumulated at a time; divides kTileRows
//   kGroupQueries   queries that share one pass over the rows
//   kStepWords      words of a row that one step of the score product takes
//   Widen           converts a row to Elements, and returns the factor that they lack
//   OutputPosition  where a column, a multiple of 4, lies in its 32 of a Panel's output
//   EvenMagnitude, Peaks   for bf16 only: how large a row's values are, and its largest
//   kFetchesWhileScoring   optional: the next strip is readied by a chore (chores.h)
// A *word* is 32 bits of Elements: one float or two bf16.
#pragma once

#include "kernels/cpu/target.h"

namespace mla::cpu {
namespace {  // NOLINT: each target needs its own copy.

template <typename T>
T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
void Store(void* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

template <typename Base, RowShape kShape>
struct Shaped : Base {
  static constexpr int kKeyWidth = kShape.key_width;
  static constexpr int kValueWidth = kShape.value_width;
};

template <typename Isa>
constexpr int kLanes = sizeof(typename Isa::Floats) / sizeof(float);
template <typename Isa>
constexpr int kWordElements = sizeof(uint32_t) / sizeof(typename Isa::Element);
template <typename Isa>
constexpr int kRowWords = Isa::kKeyWidth / kWordElements<Isa>;

constexpr int kLineBytes = 64;

// Rows ready to be multiplied. A strip's rows lie one after another. Those that pad the last strip
// and the last depth are zero. A product's last block of columns may read a little past a row that
// is all value, so the buffer must not be the last member.
template <typename Isa>
struct alignas(64) Tile {
  typename Isa::Element buffer[Isa::kTileRows][Isa::kKeyWidth];
  // Into the buffer, or straight into the cache.
  const typename Isa::Element* rows[Isa::kTileRows];
  float factors[Isa::kTileRows];
  int count;
};

// The state of up to 16 queries. Queries never mix, so the unused ones may hold anything.
template <typename Isa>
struct alignas(64) Panel {
  // Lets a product's last block of columns overhang, and spreads the queries over the cache's sets.
  static constexpr int kOutputStride = Isa::kValueWidth + 16;

  uint32_t queries[kRowWords<Isa> / Isa::kStepWords][kPanelQueries][Isa::kStepWords];
  float output[kPanelQueries][kOutputStride];  // Not yet divided by `total`.
  float scores[Isa::kTileRows][kPanelQueries];
  // Each weight is the sum of its terms. Only bf16 needs two: see NeedsTwoTerms in attend.h.
  uint32_t weights[kWordElements<Isa>][Isa::kTileRows / kWordElements<Isa>][kPanelQueries];
  float to_log2[kPanelQueries];  // Turns a dot product into a base-2 score.
  float largest[kPanelQueries];
  float total[kPanelQueries];
  int count;

  void SetQuery(int lane, const typename Isa::Element* query) {
    for (auto& step : queries) {
      std::memcpy(step[lane], query, sizeof(step[lane]));
      query += Isa::kStepWords * kWordElements<Isa>;
    }
  }
};

// A Panel's sums over the laps that it has finished, relative to the largest score at that time.
template <typename Isa>
struct alignas(64) Carry {
  float output[kPanelQueries][Isa::kValueWidth];
  float largest[kPanelQueries];
  float total[kPanelQueries];
};

// Where one accumulation stands among a tile's: there is one for each term of each panel.
struct Pass {
  bool first;
  bool last;
};

// Asks for the next tile's cache lines one at a time from inside the products, since a burst would
// fill the core's miss buffers and stall it.
struct Prefetcher {
  const uint8_t* const* next;
  const uint8_t* const* last;

  void Step() {
    __builtin_prefetch(*next, /*rw=*/0, /*locality=*/2);
    next += next != last;
  }
};

}  // namespace
}  // namespace mla::cpu
