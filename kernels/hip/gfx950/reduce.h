// Merges the partials of split queries. It is a launch of its own, so it needs no fence, and it
// uses no instruction that is special to gfx950.
#pragma once

#include "kernels/args.h"
#include "kernels/hip/gfx950/results.h"

namespace mla::gfx950 {

// A weighted sum of kCount columns, with weights relative to 2^maximum.
template <int kCount>
struct Mixture {
  float maximum = kLowest;
  float total = 0;
  Floats<kCount> sums = {};

  MLA_DEVICE void Add(const Mixture& other) {
    const float larger = Max(maximum, other.maximum);
    const float own_factor = Exp2(maximum - larger);
    const float other_factor = Exp2(other.maximum - larger);
    maximum = larger;
    total = total * own_factor + other.total * other_factor;
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) sums[i] = sums[i] * own_factor + other.sums[i] * other_factor;
  }

  MLA_DEVICE float Mean(int index) const { return total == 0 ? 0 : sums[index] / total; }
  MLA_DEVICE Mass mass() const { return {maximum, total}; }
};

// One wave takes a slice of one query's columns, four to a lane. The more splits there are, the
// narrower the slice and the more lanes share them, so that one long sequence still fills the GPU.
MLA_DEVICE void Reduce(const AttendArgs& args) {
  const RowShape shape = args.cache.layout;
  const int ways = ReduceWays(args.plan.max_split_count);
  const int slices = ReduceWaves(shape, ways);
  const int width = kLanes / ways;
  const int position = WorkgroupIndex() / slices;
  const Merge merge = LoadUniform(args.plan.merges + position / args.plan.group_queries);
  const int index = position % args.plan.group_queries;
  if (index >= merge.query_count) return;

  const int way = Lane() / width;
  const int column = 4 * (WorkgroupIndex() % slices * width + Lane() % width);
  Mixture<4> mixture;
  constexpr int kBatch = 4;  // Partials that a lane has in flight.
  for (int first = way; first < merge.split_count; first += kBatch * ways) {
    Array<Mixture<4>, kBatch> batch;
    MLA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int split = portable::Min(first + i * ways, merge.split_count - 1);
      const int partial = merge.partial_begin + split * merge.query_count + index;
      const auto mass = Load<Mass>(PartialMass(args, shape, partial));
      batch[i] = {mass.largest, mass.total,
                  Load<Floats<4>>(PartialOutput(args, shape, partial) + column)};
    }
    MLA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * ways >= merge.split_count) batch[i].maximum = kMinusInfinity;
      MLA_UNROLL
      for (int j = 0; j < 4; ++j) batch[i].sums[j] *= batch[i].total;
      mixture.Add(batch[i]);
    }
  }
  for (int mask = width; mask < kLanes; mask *= 2) {
    Mixture<4> other = {FromPartner(mixture.maximum, mask), FromPartner(mixture.total, mask)};
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) other.sums[i] = FromPartner(mixture.sums[i], mask);
    mixture.Add(other);
  }
  if (way != 0) return;

  const int query = merge.query_begin + index;
  Floats<4> output;
  MLA_UNROLL
  for (int i = 0; i < 4; ++i) output[i] = mixture.Mean(i);
  StoreColumns(args, query, column, output);
  if (column == 0) StoreLse(args, query, mixture.mass());
}

}  // namespace mla::gfx950
