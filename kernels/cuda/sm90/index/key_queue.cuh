// One warp's keys on their way from the cache to its registers, 32 in each step.
//
// Lane l finds where row l of the step lies and fetches its scale, so pages can have any size and
// place. Eight lanes then copy each key. No other warp reads them, so there are no barriers.
#pragma once

#include "kernels/cuda/sm90/index/share.cuh"

namespace mla::sm90::indexer {

// As a matrix operand, a key is spread over a quad: lane c has chunks c and c + 4.
inline constexpr int kKeyChunks = kIndexKeyWidth / kChunkBytes;
inline constexpr int kLaneWords = kIndexKeyWidth / 4 / sizeof(uint32_t);

class KeyQueue {
 public:
  static constexpr int kStages = 2;

  struct alignas(kWarpThreads* kChunkBytes) Stages {
    // Odd quads' keys have their halves swapped, so that two quads read from different banks.
    uint4 chunks[kStages][kWarpThreads][kKeyChunks];
    float scales[kStages][kWarpThreads];
  };

  // Starts to fetch the first steps.
  __device__ KeyQueue(const ChooseRowsArgs& args, const Share& share, Lane lane, Stages& stages)
      : args_(args),
        share_(share),
        lane_(lane),
        stages_(stages),
        map_(args.maps[share.token]),
        policy_(CachePolicy(/*read_once=*/true)) {
    int32_t pages[kStages];
#pragma unroll
    for (int step = 0; step < kStages; ++step) pages[step] = PageOf(step);
    next_page_ = PageOf(kStages);
#pragma unroll
    for (int step = 0; step < kStages; ++step) Fetch(step, pages[step]);
  }

  // Waits for a step's keys. Returns the size of this lane's key's scale, whose sign is then in the
  // codes.
  __device__ float Await(uint32_t step) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
    __syncwarp();  // The other lanes' copies have landed too.
    const float scale = stages_.scales[step % kStages][lane_.index];
    if (__any_sync(kAllLanes, scale < 0)) {
      auto* words = reinterpret_cast<uint32_t*>(stages_.chunks[step % kStages][lane_.index]);
#pragma unroll 1
      for (int i = 0; i < kIndexKeyWidth / 4; ++i) words[i] ^= scale < 0 ? 0x80808080 : 0;
      __syncwarp();
    }
    return fabsf(scale);
  }

  // This lane's part of the key of lane `member` of its quad.
  __device__ void Read(uint32_t (&codes)[kLaneWords], uint32_t step, int member) const {
    const uint4* key = stages_.chunks[step % kStages][4 * lane_.g() + member];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 chunk = key[lane_.index % kKeyChunks ^ 4 * half];
      codes[4 * half] = chunk.x;
      codes[4 * half + 1] = chunk.y;
      codes[4 * half + 2] = chunk.z;
      codes[4 * half + 3] = chunk.w;
    }
  }

  // Gives a step's stage to a later one.
  __device__ void Release(uint32_t step) {
    __syncwarp();  // Every lane has read it.
    Fetch(step + kStages, next_page_);
    next_page_ = PageOf(step + kStages + 1);
  }

  // Can be past the token's end.
  __device__ uint32_t RowOf(uint32_t step) const {
    return share_.first_row + step * share_.row_pitch + lane_.thread();
  }

 private:
  // The last row stands in for those after it, which must not be read.
  __device__ int32_t FetchedRow(uint32_t step) const {
    return min(RowOf(step), share_.visible - 1u);
  }

  __device__ int32_t PageOf(uint32_t step) const {
    return *portable::EntryOf(args_, map_, FetchedRow(step));
  }

  __device__ void Fetch(uint32_t step, int32_t page) {
    constexpr int kCopyRows = kWarpThreads / kKeyChunks;
    if (step < share_.steps) {
      const portable::IndexKey key = portable::KeyAt(args_, map_, page, FetchedRow(step));
      // Not a sum, part of which could stay in a uniform register: see CopyChunk.
      const uint32_t to = SharedAddress(stages_.chunks[step % kStages]) ^ lane_.index * kChunkBytes;
#pragma unroll
      for (int quad = 0; quad < kWarpThreads / kCopyRows; ++quad) {
        const uintptr_t codes = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(key.codes),
                                            quad * kCopyRows + lane_.index / kKeyChunks);
        CopyChunk((to ^ quad % 2 * 4 * kChunkBytes) + quad * kCopyRows * kIndexKeyWidth,
                  reinterpret_cast<const uint4*>(codes) + lane_.index % kKeyChunks, policy_);
      }
      CopyWord(SharedAddress(&stages_.scales[step % kStages][lane_.index]), key.scale);
    }
    EndCopyGroup();  // Even an empty one, since Await counts groups.
  }

  const ChooseRowsArgs& args_;
  const Share share_;
  const Lane lane_;
  Stages& stages_;
  const RowMap map_;
  const uint64_t policy_;
  int32_t next_page_;
};

}  // namespace mla::sm90::indexer
