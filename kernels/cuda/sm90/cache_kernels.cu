// The kernels around attention: page table updates and look-ups, page copies and row transfers.
#include <algorithm>

#include "kernels/cuda/sm90/launch.h"
#include "kernels/cuda/sm90/ptx.cuh"
#include "kernels/index_args.h"
#include "kernels/rows/codec.h"
#include "kernels/rows/dispatch.h"
#include "kernels/rows/shapes.h"

namespace mla::sm90 {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockRows = kThreads / kWarpThreads;  // A warp moves one row.

// Copies neighbouring rows and their scales with `threads` threads, of which this is `thread`.
__device__ void CopyRows(uint8_t* to_data, uint8_t* to_scales, const uint8_t* data,
                         const uint8_t* scales, const RowLayout& layout, int rows, int thread,
                         int threads) {
  for (int i = thread; i < rows * layout.data_bytes() / 16; i += threads) {
    reinterpret_cast<uint4*>(to_data)[i] = reinterpret_cast<const uint4*>(data)[i];
  }
  for (int i = thread; i < rows * layout.scale_bytes(); i += threads) to_scales[i] = scales[i];
}

// Lane l takes value l of each group of 32.
//
// With the type fixed, no branch comes between the loads, and they are all in flight at once.
template <DType kDType, int kGroups>
__device__ void LoadValues(float (&values)[kGroups], const uint8_t* data, const uint8_t* scales,
                           int lane) {
  static_assert(kMxGroupValues == kWarpThreads);
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    values[group] = RowValue(kDType, data, scales, group * kMxGroupValues + lane);
  }
}

template <int kGroups>
__device__ void LoadValues(float (&values)[kGroups], DType dtype, const uint8_t* data,
                           const uint8_t* scales, int lane) {
  switch (dtype) {
    case DType::kBf16:
      return LoadValues<DType::kBf16>(values, data, scales, lane);
    case DType::kF16:
      return LoadValues<DType::kF16>(values, data, scales, lane);
    case DType::kF32:
      return LoadValues<DType::kF32>(values, data, scales, lane);
    case DType::kFp8:
      return LoadValues<DType::kFp8>(values, data, scales, lane);
    case DType::kMxfp4:
      return LoadValues<DType::kMxfp4>(values, data, scales, lane);
    case DType::kFlashMla:
      return LoadValues<DType::kFlashMla>(values, data, scales, lane);
  }
}

template <int kGroups>
__device__ void StoreBf16(uint8_t* data, const float* values, int lane) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    reinterpret_cast<uint16_t*>(data)[group * kMxGroupValues + lane] = FloatToBf16(values[group]);
  }
}

// Values that share one scale.
template <int kGroups>
__device__ void StoreFp8(uint8_t* data, uint8_t* to_scale, const float* values, float source_scale,
                         int lane) {
  uint32_t largest = 0;
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    largest = max(largest, FiniteMagnitudeBits(values[group]));
  }
  const float scale = Fp8Scale(__reduce_max_sync(kAllLanes, largest), source_scale);
  if (lane == 0) *reinterpret_cast<float*>(to_scale) = scale;
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    data[group * kMxGroupValues + lane] = QuantiseFp8(values[group], scale);
  }
}

template <KvFormat kFormat, int kGroups>
__device__ void StoreValues(const CacheView& row, const float (&values)[kGroups],
                            float source_scale, int lane) {
  if constexpr (kFormat == KvFormat::kBf16) {
    StoreBf16<kGroups>(row.rows, values, lane);
  } else if constexpr (kFormat == KvFormat::kFp8) {
    StoreFp8<kGroups>(row.rows, row.scales, values, source_scale, lane);
  } else if constexpr (kFormat == KvFormat::kFlashMla) {
    constexpr int kSharing = kFlashMlaGroupValues / kMxGroupValues;  // A lane's values for a scale.
    constexpr int kCodes = kFlashMlaGroups * kSharing;
#pragma unroll
    for (int i = 0; i < kFlashMlaGroups; ++i) {
      StoreFp8<kSharing>(row.rows + i * kFlashMlaGroupValues,
                         row.rows + kFlashMlaScalesOffset + 4 * i, values + i * kSharing,
                         GroupSourceScale(source_scale), lane);
    }
    StoreBf16<kGroups - kCodes>(row.rows + kFlashMlaRotaryOffset, values + kCodes, lane);
  } else {
    static_assert(kFormat == KvFormat::kMxfp4);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint8_t scale = MxScale(__reduce_max_sync(kAllLanes, MagnitudeBits(values[group])));
      const uint32_t code = QuantiseFp4(values[group], scale);
      const uint32_t neighbour = __shfl_down_sync(kAllLanes, code, 1);
      if (lane % 2 == 0) row.rows[(group * kMxGroupValues + lane) / 2] = code | neighbour << 4;
      if (lane == 0) row.scales[group] = scale;
    }
  }
}

template <typename R, bool kWrite>
__global__ __launch_bounds__(kThreads) void TransferRows(const TransferArgs args) {
  constexpr RowLayout kRows = R::kRows;
  const int index = blockIdx.x * kBlockRows + threadIdx.x / kWarpThreads;
  const int lane = threadIdx.x % kWarpThreads;
  if (index >= args.count) return;
  const RowTransfer transfer = args.transfers[index];
  const CacheView row = CacheFrom(args.cache, SlotOf(args.cache, transfer.map, transfer.row));
  uint8_t* data = args.buffer + transfer.data_offset;
  uint8_t* scales = args.buffer + transfer.scale_offset;
  if constexpr (!kWrite) {
    CopyRows(data, scales, row.rows, row.scales, kRows, 1, lane, kWarpThreads);
  } else if (transfer.dtype == ToDType(kRows.format)) {
    CopyRows(row.rows, row.scales, data, scales, kRows, 1, lane, kWarpThreads);
  } else {
    float values[kRows.mx_groups()];
    LoadValues(values, transfer.dtype, data, scales, lane);
    StoreValues<kRows.format>(row, values, SourceScale(transfer.dtype, data, scales), lane);
  }
}

__global__ __launch_bounds__(kThreads) void UpdateTable(const UpdateTableArgs args) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < args.count) args.page_table[args.updates[index].entry] = args.updates[index].page;
}

// Block (list, part of it).
__global__ __launch_bounds__(kThreads) void LocateRows(const LocateRowsArgs args) {
  const RowList list = args.lists[blockIdx.x];
  const int index = blockIdx.y * kThreads + threadIdx.x;
  if (index >= list.count) return;
  int32_t& row = args.rows[list.first + index];
  row = static_cast<int32_t>(SlotOf(args.cache, {list.table_begin, 0}, row));
}

// Block (copy, first layer).
__global__ __launch_bounds__(kThreads) void CopyPages(const CopyPagesArgs args) {
  const PageCopy copy = args.copies[blockIdx.x];
  const RowLayout& layout = args.cache.layout;
  for (int64_t layer = blockIdx.y; layer < args.layers; layer += gridDim.y) {
    const int64_t base = layer * args.layer_slots;
    const CacheView from = CacheFrom(args.cache, base + SlotInPage(layout, copy.from, 0));
    const CacheView to = CacheFrom(args.cache, base + SlotInPage(layout, copy.to, 0));
    CopyRows(to.rows, to.scales, from.rows, from.scales, layout, layout.page_tokens(), threadIdx.x,
             kThreads);
  }
}

template <typename Args>
cudaError_t Launch(void (*kernel)(Args), dim3 grid, cudaStream_t stream, const Args& args) {
  const cudaLaunchConfig_t config = {grid, dim3(kThreads), 0, stream};
  return cudaLaunchKernelEx(&config, kernel, args);
}

dim3 BlocksFor(int count, int per_block) {
  return {static_cast<unsigned>(count - 1) / per_block + 1};
}

template <bool kWrite>
cudaError_t LaunchTransfer(cudaStream_t stream, const TransferArgs& args) {
  const auto launch = [&]<RowLayout kRows>() {
    return Launch(TransferRows<Rows<kRows>, kWrite>, BlocksFor(args.count, kBlockRows), stream,
                  args);
  };
  if (args.cache.layout.SameRows(kIndexKeyRows)) return launch.template operator()<kIndexKeyRows>();
  return WithShape(args.cache.layout, [&]<RowShape kShape>() {
    return WithLayout(PackedLayout(args.cache.layout.format), [&]<RowLayout kRows>() {
      if constexpr (HasShape(kRows.format, kShape)) {
        return launch.template operator()<PackedLayout(kRows.format, kShape)>();
      }
      return cudaErrorInvalidValue;
    });
  });
}

}  // namespace

cudaError_t LaunchUpdateTable(cudaStream_t stream, const UpdateTableArgs& args) {
  return Launch(UpdateTable, BlocksFor(args.count, kThreads), stream, args);
}

cudaError_t LaunchLocateRows(cudaStream_t stream, const LocateRowsArgs& args) {
  static_assert(kMaxListedRows % kThreads == 0);
  return Launch(LocateRows, dim3(args.count, kMaxListedRows / kThreads), stream, args);
}

cudaError_t LaunchCopyPages(cudaStream_t stream, const CopyPagesArgs& args) {
  constexpr int kMaxGridY = 65535;
  return Launch(CopyPages, dim3(args.count, std::min(args.layers, kMaxGridY)), stream, args);
}

cudaError_t LaunchWriteRows(cudaStream_t stream, const TransferArgs& args) {
  return LaunchTransfer<true>(stream, args);
}

cudaError_t LaunchReadRows(cudaStream_t stream, const TransferArgs& args) {
  return LaunchTransfer<false>(stream, args);
}

}  // namespace mla::sm90
