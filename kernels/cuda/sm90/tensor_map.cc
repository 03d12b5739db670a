#include "kernels/cuda/sm90/tensor_map.h"

#include <cudaTypedefs.h>

namespace mla::sm90 {
namespace {

// We do not link the driver, so that the programs start without one.
PFN_cuTensorMapEncodeTiled_v12000 FindEncoder() {
  constexpr char kName[] = "cuTensorMapEncodeTiled";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

cudaError_t DescribeRows(CUtensorMap& map, const CacheView& cache, Box box) {
  static const auto encode = FindEncoder();
  if (encode == nullptr) return cudaErrorInsufficientDriver;
  // Only rows that a split names are ever copied, so the map need not know where the cache ends.
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(cache.layout.data_bytes() / kBoxUnitBytes),
                              cuuint64_t{1} << 31};
  const cuuint64_t stride = cache.layout.row_stride;
  const cuuint32_t box_sizes[] = {static_cast<cuuint32_t>(box.bytes / kBoxUnitBytes),
                                  static_cast<cuuint32_t>(box.rows)};
  const cuuint32_t steps[] = {1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, cache.rows, sizes, &stride, box_sizes, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             box.is_slab ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace mla::sm90
