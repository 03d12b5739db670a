#include "kernels/cuda/sm90/narrow/widen.cuh"
#include "kernels/cuda/sm90/tensor_map.h"
#include "kernels/cuda/sm90/wide/f16_codecs.cuh"
#include "kernels/cuda/sm90/wide/transpose.cuh"
#include "tests/sm90/probes.h"

namespace mla::sm90::test {
namespace {

using wide::kSlabBytes;

__device__ Lane OwnLane() { return {threadIdx.x / kWarpThreads, threadIdx.x % kWarpThreads}; }

// Lays `lines` lines of `slabs` * 128 bytes out as slabs.
__device__ void FillSlabs(uint32_t to, const uint8_t* from, int lines, int slabs) {
  for (int i = threadIdx.x; i < lines * slabs * kLineChunks; i += kProbeThreads) {
    const int slab = i / kLineChunks % slabs;
    StoreChunk(to + slab * kSlabBytes + SlabOffset(i / kLineChunks / slabs, i % kLineChunks),
               reinterpret_cast<const uint4*>(from)[i]);
  }
  FenceAsyncProxy();
  __syncthreads();
}

// By the layout that wgmma.cuh describes.
template <int kCount>
__device__ void StoreSums(uint8_t* out, float (&sums)[kCount]) {
  MmaCommit();
  MmaWait<0>();
  Pin(sums);
  const Lane lane = OwnLane();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int row = 16 * lane.warp + lane.g() + i / 2 % 2 * 8;
    reinterpret_cast<float*>(out)[row * 2 * kCount + i / 4 * 8 + 2 * lane.c() + i % 2] = sums[i];
  }
}

template <Operand kOperand, int kColumns, bool kInRegisters>
__global__ void Lines(const uint8_t* in, uint8_t* out) {
  __shared__ __align__(kSlabAlignment) uint8_t slabs[2][kSlabBytes];
  const uint32_t a = SharedAddress(slabs[0]);
  const uint32_t b = SharedAddress(slabs[1]);
  FillSlabs(a, in, 64, 1);
  FillSlabs(b, in + kSlabBytes, kColumns, 1);
  uint32_t operands[kSlabSteps][4];
#pragma unroll
  for (int step = 0; step < kSlabSteps; ++step) {
    LoadMatrices(operands[step],
                 a + OwnLane().warp * 16 * kSlabLineBytes + StepOffset(OwnLane().index, step));
  }
  float sums[kColumns / 2];
  for (float& sum : sums) sum = NAN;  // The first step must not add to it.
  MmaFence();
#pragma unroll
  for (int step = 0; step < kSlabSteps; ++step) {
    if constexpr (kInRegisters) {
      Mma<kOperand>(sums, operands[step], SlabDescriptor(b, step), step > 0);
    } else {
      MmaShared<kOperand>(sums, SlabDescriptor(a, step), SlabDescriptor(b, step), step > 0);
    }
  }
  StoreSums(out, sums);
}

template <Operand kOperand, int kColumns>
__global__ void Values(const uint8_t* in, uint8_t* out) {
  constexpr bool kFp8 = kOperand == Operand::kE4m3;
  __shared__ __align__(kSlabAlignment) uint8_t slabs[5][kSlabBytes];
  const uint32_t weights = SharedAddress(slabs[0]);
  const uint32_t values = SharedAddress(slabs[1]);
  const uint32_t transposed = SharedAddress(slabs[3]);
  FillSlabs(weights, in, 64, 1);
  FillSlabs(values, in + kSlabBytes, 64, kFp8 ? 2 : kColumns / 64);
  if constexpr (kFp8) {
    wide::TransposeCodes(transposed, values, OwnLane());
    FenceAsyncProxy();
    __syncthreads();
  }
  float sums[kColumns / 2] = {};
  MmaFence();
#pragma unroll
  for (int step = 0; step < (kFp8 ? 2 : 4); ++step) {
    MmaShared<kOperand>(
        sums, SlabDescriptor(weights, step),
        kFp8 ? ShortSlabDescriptor(transposed, step) : TransposedDescriptor(values, step), true);
  }
  StoreSums(out, sums);
}

__global__ void Fp8(const uint8_t* in, uint8_t* out) {
  const uint4 codes = reinterpret_cast<const uint4*>(in)[threadIdx.x];
  uint4* to = reinterpret_cast<uint4*>(out) + 3 * threadIdx.x;
  for (int chunk = 0; chunk < 2; ++chunk) {
    to[chunk] = wide::F16Codec<KvFormat::kFp8>::Widen(codes, chunk);
  }
  narrow::Operands operands;
  narrow::Widen<KvFormat::kFp8>::Values(operands, {{codes.x}}, {});
  to[2] = {operands[0][0], operands[0][1]};
}

__global__ void Mxfp4(const uint8_t* in, uint8_t* out) {
  using Codec = wide::F16Codec<KvFormat::kMxfp4>;
  const uint4 codes = reinterpret_cast<const uint4*>(in)[2 * threadIdx.x];
  const uint4 scales = reinterpret_cast<const uint4*>(in)[2 * threadIdx.x + 1];
  uint4* to = reinterpret_cast<uint4*>(out) + 6 * threadIdx.x;
  for (int chunk = 0; chunk < Codec::kChunks; ++chunk) {
    to[chunk] = Codec::Widen(codes, chunk, Codec::Exponent(scales.x, scales.y));
  }
  uint32_t pairs[4];
  narrow::Widen<KvFormat::kMxfp4>::Nibbles(pairs, codes.x);
  to[4] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  to[5] = {__float_as_uint(Codec::RowScale(scales.y))};
}

__global__ void Roundings(const uint8_t* in, uint8_t* out) {
  const float4 x = reinterpret_cast<const float4*>(in)[threadIdx.x];
  reinterpret_cast<uint4*>(out)[threadIdx.x] = {PackFp8(x.x, x.y, x.z, x.w), PackBf16(x.x, x.y),
                                                PackF16(x.x, x.y),
                                                LargerBf16(PackBf16(x.x, x.y), PackBf16(x.z, x.w))};
}

__global__ void __cluster_dims__(2) Pair(const __grid_constant__ CUtensorMap rows, uint8_t* out) {
  __shared__ __align__(kSlabAlignment) uint8_t slabs[2][kSlabBytes];
  __shared__ Mbarrier landed;
  if (threadIdx.x == 0) {
    landed.Init(1);
    FenceAsyncProxy();
  }
  ClusterSync();
  if (threadIdx.x < kWarpThreads && ElectOne()) {
    landed.ExpectBytes(sizeof(slabs));
    CopyBoxToPair(SharedAddress(slabs[blockIdx.x]), rows,
                  (3 + blockIdx.x) * kSlabLineBytes / kBoxUnitBytes, 3, landed, CachePolicy(false));
    landed.Arrive();
  }
  landed.Wait(0);
  constexpr int kChunks = sizeof(slabs) / kChunkBytes;
  for (int i = threadIdx.x; i < kChunks; i += kProbeThreads) {
    reinterpret_cast<uint4*>(out)[blockIdx.x * kChunks + i] =
        LoadChunk(SharedAddress(slabs) + SlabOffset(i / kLineChunks, i % kLineChunks));
  }
}

using Kernel = void (*)(const uint8_t*, uint8_t*);

template <typename... Arguments>
bool Launch(Stream stream, int blocks, void (*kernel)(Arguments...), Arguments... arguments) {
  const cudaLaunchConfig_t config = {dim3(blocks), dim3(kProbeThreads), 0,
                                     static_cast<cudaStream_t>(stream.native)};
  return cudaLaunchKernelEx(&config, kernel, arguments...) == cudaSuccess;
}

template <Operand kOperand, bool kInRegisters>
Kernel LinesOf(int columns) {
  if (columns == 16) return Lines<kOperand, 16, kInRegisters>;
  return columns == 32 ? Lines<kOperand, 32, kInRegisters> : Lines<kOperand, 64, kInRegisters>;
}

template <Operand kOperand>
Kernel LinesOf(int columns, bool in_registers) {
  return in_registers ? LinesOf<kOperand, true>(columns) : LinesOf<kOperand, false>(columns);
}

}  // namespace

bool MultiplyLines(Stream stream, Type type, int columns, bool a_in_registers, const uint8_t* in,
                   uint8_t* out) {
  const Kernel kernels[] = {LinesOf<Operand::kBf16>(columns, a_in_registers),
                            LinesOf<Operand::kF16>(columns, a_in_registers),
                            LinesOf<Operand::kE4m3>(columns, a_in_registers)};
  return Launch(stream, 1, kernels[static_cast<int>(type)], in, out);
}

bool MultiplyValues(Stream stream, Type type, int columns, const uint8_t* in, uint8_t* out) {
  const Kernel kernels[][3] = {
      {Values<Operand::kBf16, 128>, Values<Operand::kF16, 128>},
      {Values<Operand::kBf16, 256>, Values<Operand::kF16, 256>, Values<Operand::kE4m3, 256>}};
  return Launch(stream, 1, kernels[columns / 256][static_cast<int>(type)], in, out);
}

bool WidenFp8(Stream stream, const uint8_t* in, uint8_t* out) {
  return Launch(stream, 1, Fp8, in, out);
}

bool WidenMxfp4(Stream stream, const uint8_t* in, uint8_t* out) {
  return Launch(stream, 1, Mxfp4, in, out);
}

bool Round(Stream stream, const uint8_t* in, uint8_t* out) {
  return Launch(stream, 1, Roundings, in, out);
}

bool CopySlabsToPair(Stream stream, const uint8_t* in, uint8_t* out) {
  CUtensorMap rows;
  const CacheView cache = {.rows = const_cast<uint8_t*>(in), .layout = kFp8Rows};
  return DescribeRows(rows, cache, {kSlabLineBytes, kTileRows, true}) == cudaSuccess &&
         Launch(stream, 2, Pair, rows, out);
}

}  // namespace mla::sm90::test
