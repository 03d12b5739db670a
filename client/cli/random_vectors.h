// The data of mla-client bench.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "kernels/rows/format.h"
#include "mla/v1/decode.pb.h"

namespace mla::cli {

// N(0,1) bf16 vectors, drawn once and handed out in a cycle. Any thread may call.
class RandomVectors {
 public:
  static constexpr int64_t kVectors = 1021;  // A prime, so that no two sequences are in phase.

  explicit RandomVectors(RowShape shape);

  RowShape shape() const { return shape_; }

  // Where in the cycle the next `count` start.
  int64_t Advance(int64_t count) { return next_.fetch_add(count) % kVectors; }
  v1::Tensor Get(int64_t first, int64_t count) const;
  v1::Tensor Take(int64_t count) { return Get(Advance(count), count); }
  // Index keys or queries. Each starts anywhere among the values, so that few scores tie.
  v1::Tensor TakeIndexVectors(int64_t count);

 private:
  const RowShape shape_;
  std::vector<uint16_t> codes_;
  std::atomic<int64_t> next_ = 0;
};

}  // namespace mla::cli
