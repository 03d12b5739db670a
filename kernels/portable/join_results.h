// Widens a finished softmax by a sink, by an earlier result over other rows, or by both.
#pragma once

#include "kernels/portable/tensors.h"

namespace mla::portable {

// Each of the three is a set of terms with a log-sum-exp, and gets its share of their total. A sink
// is one term with no value. The inputs are float32, so that a bf16 output is rounded only once.
//
// A block takes kBlockQueries queries. The outputs may lie exactly over either pair of inputs.
struct JoinResults {
  static constexpr int kThreads = 256;

  struct Args {
    const Values* output;        // [queries, runs]
    const float* lse;            // [queries]
    const Values* prior_output;  // Like those two, or both null.
    const float* prior_lse;
    const float* sinks;           // [sink_count], repeated along the queries. May be null.
    const int32_t* live_queries;  // If not null, queries from this number on are left alone.
    Strided to;
    float* to_lse;  // May be null.
    int32_t queries;
    int32_t heads;
    int32_t runs;  // Of an output.
    int32_t sink_count;
    OutputType output_type;
    int32_t lse_omits_sinks;
    uint32_t positive_empty_lse;  // As in AttendArgs.
  };

  struct Shares {
    float own;
    float prior;
    float lse;  // Of all three.
  };

  struct Notes {
    Shares shares[kBlockQueries];
  };

  template <typename Block>
  static MLA_PORTABLE void Run(const Block& block, const Args& args, Notes& notes) {
    const int32_t first = block.index() * kBlockQueries;
    const int32_t end =
        args.live_queries == nullptr ? args.queries : Min(args.queries, *args.live_queries);
    const int32_t count = Max(0, Min(kBlockQueries, end - first));
    ForEach(block, count, [&](int32_t i) {
      const int32_t query = first + i;
      const float own = args.lse[query];
      const float prior = args.prior_lse == nullptr ? kNoTerms : args.prior_lse[query];
      const float sink = args.sinks == nullptr ? kNoTerms : args.sinks[query % args.sink_count];
      const Shares shares = SharesOf(own, prior, sink);
      notes.shares[i] = shares;
      if (args.to_lse == nullptr) return;
      const float lse = args.lse_omits_sinks ? SharesOf(own, prior, kNoTerms).lse : shares.lse;
      args.to_lse[query] = StoredLse(args, lse);
    });
    ForEach(block, count * args.runs, [&](int32_t i) {
      const int32_t query = first + i / args.runs;
      const Shares shares = notes.shares[i / args.runs];
      Values values = args.output[first * args.runs + i];
      for (float& value : values.values) value *= shares.own;
      // What the output of an empty result holds must not matter, not even times zero.
      if (args.prior_output != nullptr && shares.prior != 0) {
        const Values prior = args.prior_output[first * args.runs + i];
        for (int j = 0; j < kRunValues; ++j) values.values[j] += shares.prior * prior.values[j];
      }
      uint8_t* const to = args.to.At(query / args.heads, query % args.heads);
      if (args.output_type == OutputType::kBf16) return StoreBf16Run(to, i % args.runs, values);
      reinterpret_cast<Values*>(to)[i % args.runs] = values;
    });
  }

 private:
  static constexpr float kNoTerms = -__builtin_huge_valf();

  // Never subtracts one infinity from another. A NaN stays one.
  static MLA_PORTABLE float Weight(float lse, float peak) {
    if (lse == kNoTerms) return 0;
    return lse == peak ? 1 : Exp(lse - peak);
  }

  static MLA_PORTABLE Shares SharesOf(float own, float prior, float sink) {
    const float peak = Max(Max(own, prior), sink);
    const float own_weight = Weight(own, peak);
    const float prior_weight = Weight(prior, peak);
    const float total = own_weight + prior_weight + Weight(sink, peak);
    if (total == 0) return {0, 0, kNoTerms};
    return {own_weight / total, prior_weight / total, peak + Log(total)};
  }
};

}  // namespace mla::portable
