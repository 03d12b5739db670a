// Every kernel of the code object. The entry points, the model and the launcher are all generated
// from these two lists.
#pragma once

#include <stdint.h>

#include "kernels/args.h"
#include "kernels/hip/gfx950/probes.h"
#include "kernels/hip/gfx950/shape.h"
#include "kernels/portable/catalog.h"

// X(name, rows, precision, group's queries, optional ForeignCache). Each takes AttendArgs.
#define MLA_GFX950_ATTENTION_KERNELS(X)                             \
  X(mla_attend_bf16_16, kBf16Rows, kDefault, 16)                    \
  X(mla_attend_bf16_64, kBf16Rows, kDefault, 64)                    \
  X(mla_attend_bf16_128, kBf16Rows, kDefault, 128)                  \
  X(mla_attend_bf16_w1_64, kBf16Rows, kBf16, 64)                    \
  X(mla_attend_bf16_w1_128, kBf16Rows, kBf16, 128)                  \
  X(mla_attend_fp8_16, kFp8Rows, kDefault, 16)                      \
  X(mla_attend_fp8_64, kFp8Rows, kDefault, 64)                      \
  X(mla_attend_fp8_128, kFp8Rows, kDefault, 128)                    \
  X(mla_attend_fp8_q8_64, kFp8Rows, kFp8, 64)                       \
  X(mla_attend_fp8_q8_128, kFp8Rows, kFp8, 128)                     \
  X(mla_attend_mxfp4_16, kMxfp4Rows, kDefault, 16)                  \
  X(mla_attend_mxfp4_64, kMxfp4Rows, kDefault, 64)                  \
  X(mla_attend_mxfp4_128, kMxfp4Rows, kDefault, 128)                \
  X(mla_attend_mxfp4_q8_16, kMxfp4Rows, kFp8, 16)                   \
  X(mla_attend_mxfp4_q8_64, kMxfp4Rows, kFp8, 64)                   \
  X(mla_attend_mxfp4_q8_128, kMxfp4Rows, kFp8, 128)                 \
  MLA_GFX950_ROWS(X, mla_attend_flashmla, kFlashMlaRows)            \
  MLA_GFX950_ROWS(X, mla_attend_f16, kBf16Rows, ForeignCache::kF16) \
  MLA_GFX950_ROW_SHAPE(X, 512, 512)                                 \
  MLA_GFX950_ROW_SHAPE(X, 320, 256)

// The kernels for another shape of row, such as mla_attend_r320_fp8_64.
#define MLA_GFX950_ROW_SHAPE(X, keys, values)                                                  \
  MLA_GFX950_ROWS(X, mla_attend_r##keys##_bf16, PackedLayout(KvFormat::kBf16, {keys, values})) \
  MLA_GFX950_ROWS(X, mla_attend_r##keys##_fp8, PackedLayout(KvFormat::kFp8, {keys, values}))   \
  MLA_GFX950_ROWS(X, mla_attend_r##keys##_mxfp4, PackedLayout(KvFormat::kMxfp4, {keys, values}))

#define MLA_GFX950_ROWS(X, stem, rows, ...)     \
  X(stem##_16, rows, kDefault, 16, __VA_ARGS__) \
  X(stem##_64, rows, kDefault, 64, __VA_ARGS__) X(stem##_128, rows, kDefault, 128, __VA_ARGS__)

// X(name, function, argument struct, threads, LDS bytes)
#define MLA_GFX950_OTHER_KERNELS(X)                                                  \
  X(mla_attend_plain, AttendPlainly<false>, AttendArgs, kPlainQueries* kLanes, 0)    \
  X(mla_attend_plain_f16, AttendPlainly<true>, AttendArgs, kPlainQueries* kLanes, 0) \
  X(mla_reduce, Reduce, AttendArgs, kLanes, 0)                                       \
  X(mla_write_rows, WriteRow, TransferArgs, kLanes, 0)                               \
  X(mla_read_rows, ReadRow, TransferArgs, kLanes, 0)                                 \
  X(mla_copy_pages, CopyPage, CopyPagesArgs, kCopyThreads, 0)                        \
  X(mla_update_table, UpdateTable, UpdateTableArgs, kLanes, 0)                       \
  X(mla_locate_rows, LocateRows, LocateRowsArgs, kCopyThreads, 0)                    \
  X(mla_index_16, ScoreIndexKeys<16>, portable::ScoreArgs, kLanes, 0)                \
  X(mla_index_32, ScoreIndexKeys<32>, portable::ScoreArgs, kLanes, 0)                \
  X(mla_index_64, ScoreIndexKeys<64>, portable::ScoreArgs, kLanes, 0)                \
  X(mla_stream_read, StreamRead, StreamArgs, kLanes, kStreamBytes)                   \
  X(mla_probe, RunProbe, ProbeArgs, kLanes, kProbeLdsBytes)                          \
  MLA_PORTABLE_KERNELS(MLA_GFX950_PORTABLE_KERNEL, X)

#define MLA_GFX950_PORTABLE_KERNEL(kernel, X)                                     \
  X(mla_portable_##kernel, RunPortable<portable::kernel>, portable::kernel::Args, \
    portable::kernel::kThreads, sizeof(portable::kernel::Notes))

namespace mla::gfx950 {

// An index into kKernels.
enum class Kernel {
#define MLA_ID(name, ...) name,
  MLA_GFX950_ATTENTION_KERNELS(MLA_ID) MLA_GFX950_OTHER_KERNELS(MLA_ID)
#undef MLA_ID
};

// The attention kernels come first in kKernels, in this order.
inline constexpr Shape kShapes[] = {
#define MLA_SHAPE(name, rows, precision, ...) {rows, Precision::precision, __VA_ARGS__},
    MLA_GFX950_ATTENTION_KERNELS(MLA_SHAPE)
#undef MLA_SHAPE
};

constexpr Shape ShapeOf(Kernel kernel) { return kShapes[static_cast<int>(kernel)]; }

constexpr bool IsListed(Shape shape) {
  bool listed = false;
  for (const Shape& other : kShapes) listed = listed || other == shape;
  return listed;
}

// Whether any request has a kernel, in every format that has the shape.
constexpr bool HasKernels(RowShape shape) {
  bool listed = true;
  for (const RowLayout& layout : kRowLayouts) {
    if (!HasShape(layout.format, shape)) continue;
    const RowLayout rows = PackedLayout(layout.format, shape);
    for (const Precision precision : kPrecisions) {
      for (int queries = 1; queries <= kMaxHeads; queries *= 2) {
        listed = listed && IsListed(ShapeFor(rows, precision, queries));
      }
    }
  }
  return listed;
}

// `shape` comes from ShapeFor.
constexpr Kernel KernelFor(Shape shape) {
  int index = 0;
  while (kShapes[index] != shape) ++index;
  return static_cast<Kernel>(index);
}

constexpr Kernel IndexKernelFor(int heads) {
  return heads <= 16   ? Kernel::mla_index_16
         : heads <= 32 ? Kernel::mla_index_32
                       : Kernel::mla_index_64;
}

struct KernelInfo {
  const char* name;
  int argument_bytes;
  int threads;
  int lds_bytes;
};

inline constexpr KernelInfo kKernels[] = {
#define MLA_ATTENTION_INFO(name, ...) \
  {#name, sizeof(AttendArgs), kWaves * kLanes, ShapeOf(Kernel::name).lds_bytes()},
#define MLA_OTHER_INFO(name, function, Args, threads, lds_bytes) \
  {#name, sizeof(Args), threads, lds_bytes},
    MLA_GFX950_ATTENTION_KERNELS(MLA_ATTENTION_INFO) MLA_GFX950_OTHER_KERNELS(MLA_OTHER_INFO)
#undef MLA_ATTENTION_INFO
#undef MLA_OTHER_INFO
};

inline constexpr int kKernelCount = sizeof(kKernels) / sizeof(kKernels[0]);

constexpr KernelInfo InfoOf(Kernel kernel) { return kKernels[static_cast<int>(kernel)]; }

}  // namespace mla::gfx950
