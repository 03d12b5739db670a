// The kernels between a caller's tensors and the packed ones that attention and the cache have.
#pragma once

#include "kernels/args.h"
#include "kernels/portable/block.h"
#include "kernels/rows/codec.h"

namespace mla::portable {

// A thread converts a run of this many neighbouring values.
inline constexpr int kRunValues = 8;
using Values = Vector<float, kRunValues>;

// Vectors of one width, for each head of each token. Addresses are multiples of a run's bytes.
struct Strided {
  uint8_t* data;
  int64_t token_stride;  // Bytes.
  int64_t head_stride;

  constexpr uint8_t* At(int32_t token, int32_t head) const {
    return data + token * token_stride + head * head_stride;
  }
};

// Queries or rows, whose two parts may lie apart.
struct Source {
  Strided latent;
  Strided rotary;
  int32_t latent_runs;
  DType dtype;  // bf16, f16, f32 or fp8, whose codes are read without a scale.
};

template <typename Code, typename Widen>
MLA_PORTABLE Values WidenRun(const uint8_t* vector, int run, const Widen& widen) {
  const auto codes = reinterpret_cast<const Vector<Code, kRunValues>*>(vector)[run];
  Values values;
  for (int i = 0; i < kRunValues; ++i) values.values[i] = widen(codes.values[i]);
  return values;
}

MLA_PORTABLE Values LoadRun(const Source& from, int32_t token, int32_t head, int run) {
  const bool rotary = run >= from.latent_runs;
  const uint8_t* latent_vector = from.latent.At(token, head);
  const uint8_t* rotary_vector = from.rotary.At(token, head);
  const uint8_t* vector = rotary ? rotary_vector : latent_vector;
  if (rotary) run -= from.latent_runs;
  if (from.dtype == DType::kBf16) {
    return WidenRun<uint16_t>(vector, run, [](uint16_t code) { return Bf16ToFloat(code); });
  }
  if (from.dtype == DType::kF16) {
    return WidenRun<uint16_t>(vector, run, [](uint16_t code) { return F16ToFloat(code); });
  }
  if (from.dtype == DType::kFp8) {
    return WidenRun<uint8_t>(vector, run, [](uint8_t code) { return Fp8ToFloat(code); });
  }
  return WidenRun<float>(vector, run, [](float value) { return value; });
}

template <typename Code, typename Narrow>
MLA_PORTABLE void StoreRun(uint8_t* vector, int run, const Values& values, const Narrow& narrow) {
  Vector<Code, kRunValues> codes;
  for (int i = 0; i < kRunValues; ++i) codes.values[i] = narrow(values.values[i]);
  reinterpret_cast<Vector<Code, kRunValues>*>(vector)[run] = codes;
}

MLA_PORTABLE void StoreBf16Run(uint8_t* vector, int run, const Values& values) {
  StoreRun<uint16_t>(vector, run, values, [](float value) { return FloatToBf16(value); });
}

// The kernels that take queries give each block this many.
inline constexpr int kBlockQueries = 4;

// Packs queries as bf16, and multiplies the caller's scales by the plan's.
struct GatherQueries {
  static constexpr int kThreads = 320;

  struct Args {
    Source from;
    const float* scales;       // [queries], or null.
    const float* plan_scales;  // Likewise.
    uint8_t* to;
    float* to_scales;
    int32_t queries;
    int32_t heads;
    int32_t runs;  // Of a query.
  };

  struct Notes {};

  template <typename Block>
  static MLA_PORTABLE void Run(const Block& block, const Args& args, Notes& /*notes*/) {
    const int32_t first = block.index() * kBlockQueries;
    ForEach(block, Min(kBlockQueries, args.queries - first) * args.runs, [&](int32_t i) {
      const int32_t query = first + i / args.runs;
      const int run = i % args.runs;
      StoreBf16Run(args.to, query * args.runs + run,
                   LoadRun(args.from, query / args.heads, query % args.heads, run));
      if (run > 0) return;
      args.to_scales[query] = (args.scales == nullptr ? 1 : args.scales[query]) *
                              (args.plan_scales == nullptr ? 1 : args.plan_scales[query]);
    });
  }
};

struct ScatterOutputs {
  static constexpr int kThreads = 256;
  using Chunk = Vector<uint32_t, 4>;

  struct Args {
    const Chunk* from;
    Strided to;
    int32_t queries;
    int32_t heads;
    int32_t chunks;  // Of an output.
  };

  struct Notes {};

  template <typename Block>
  static MLA_PORTABLE void Run(const Block& block, const Args& args, Notes& /*notes*/) {
    const int32_t first = block.index() * kBlockQueries;
    ForEach(block, Min(kBlockQueries, args.queries - first) * args.chunks, [&](int32_t i) {
      const int32_t query = first + i / args.chunks;
      auto* to = reinterpret_cast<Chunk*>(args.to.At(query / args.heads, query % args.heads));
      to[i % args.chunks] = args.from[first * args.chunks + i];
    });
  }
};

// A block for each row. It rounds as the service's writers do, unless all fp8 rows share a scale:
// that is then read, and not written.
struct WriteSlots {
  static constexpr int kThreads = 128;
  static constexpr int kGroupRuns = kMxGroupValues / kRunValues;

  struct Args {
    Source from;
    uint8_t* rows;
    uint8_t* scales;
    const void* slots;   // Of `page * page_tokens + offset`.
    int32_t* skipped;    // Set to 1 by a slot that is neither -1 nor inside the cache. May be null.
    int32_t slot_bytes;  // 4 or 8.
    int32_t row_count;   // In the cache.
    int32_t page_tokens;
    int64_t page_bytes;  // From one page to the next.
    int64_t scale_page_bytes;
    int32_t row_stride;
    int32_t scale_stride;
    int32_t runs;  // Of a row.
    KvFormat format;
  };

  struct Notes {
    uint32_t largest[kMaxKeyWidth / kRunValues];  // Of each run.
  };

  template <typename Block>
  static MLA_PORTABLE void Run(const Block& block, const Args& args, Notes& notes) {
    const int32_t token = block.index();
    const int64_t row = args.slot_bytes == 8 ? static_cast<const int64_t*>(args.slots)[token]
                                             : static_cast<const int32_t*>(args.slots)[token];
    if (row < 0 || row >= args.row_count) {
      if (row != -1 && args.skipped != nullptr) *args.skipped = 1;
      return;
    }
    const int64_t page = static_cast<int32_t>(row) / args.page_tokens;
    const int64_t offset = row - page * args.page_tokens;
    uint8_t* const data = args.rows + page * args.page_bytes + offset * args.row_stride;
    uint8_t* const scales = args.scales + page * args.scale_page_bytes + offset * args.scale_stride;

    const bool scaled = args.scale_stride != 0 || args.format == KvFormat::kFlashMla;
    ForEach(block, scaled ? args.runs : 0, [&](int run) {
      const bool fp8 = args.format != KvFormat::kMxfp4;
      uint32_t largest = 0;
      for (const float value : LoadRun(args.from, token, 0, run).values) {
        largest = Max(largest, fp8 ? FiniteMagnitudeBits(value) : MagnitudeBits(value));
      }
      notes.largest[run] = largest;
    });
    ForEach(block, args.runs, [&](int run) {
      const Values values = LoadRun(args.from, token, 0, run);
      switch (args.format) {
        case KvFormat::kBf16:
          return StoreBf16Run(data, run, values);
        case KvFormat::kFp8:
          return StoreFp8Run(args, notes, data, reinterpret_cast<float*>(scales), run, values);
        case KvFormat::kMxfp4:
          return StoreMxfp4Run(notes, data, scales, run, values);
        case KvFormat::kFlashMla:
          return StoreFlashMlaRun(notes, data, run, values);
      }
    });
  }

 private:
  static MLA_PORTABLE uint32_t LargestOf(const Notes& notes, int first_run, int runs) {
    uint32_t largest = 0;
    for (int i = 0; i < runs; ++i) largest = Max(largest, notes.largest[first_run + i]);
    return largest;
  }

  static MLA_PORTABLE void StoreFp8Run(const Args& args, const Notes& notes, uint8_t* data,
                                       float* stored_scale, int run, const Values& values) {
    const bool shared = args.scale_stride == 0;
    const float scale = shared ? *stored_scale : Fp8Scale(LargestOf(notes, 0, args.runs));
    if (!shared && run == 0) *stored_scale = scale;
    StoreRun<uint8_t>(data, run, values, [&](float value) { return QuantiseFp8(value, scale); });
  }

  static MLA_PORTABLE void StoreFlashMlaRun(const Notes& notes, uint8_t* data, int run,
                                            const Values& values) {
    constexpr int kRuns = kFlashMlaGroupValues / kRunValues;  // Of a group.
    const int group = run / kRuns;
    if (group == kFlashMlaGroups)
      return StoreBf16Run(data + kFlashMlaRotaryOffset, run % kRuns, values);
    const float scale = Fp8Scale(LargestOf(notes, group * kRuns, kRuns), GroupSourceScale(0));
    if (run % kRuns == 0) reinterpret_cast<float*>(data + kFlashMlaScalesOffset)[group] = scale;
    StoreRun<uint8_t>(data, run, values, [&](float value) { return QuantiseFp8(value, scale); });
  }

  static MLA_PORTABLE void StoreMxfp4Run(const Notes& notes, uint8_t* data, uint8_t* scales,
                                         int run, const Values& values) {
    const int group = run / kGroupRuns;
    const uint8_t scale = MxScale(LargestOf(notes, group * kGroupRuns, kGroupRuns));
    if (run % kGroupRuns == 0) scales[group] = scale;
    uint32_t codes = 0;
    for (int i = 0; i < kRunValues; ++i) {
      codes |= uint32_t{QuantiseFp4(values.values[i], scale)} << (4 * i);
    }
    reinterpret_cast<uint32_t*>(data)[run] = codes;
  }
};

}  // namespace mla::portable
