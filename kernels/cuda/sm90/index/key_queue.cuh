// One warp's keys on their way from the cache to its registers, 32 in each step.
//
// Lane l finds where row l of the step lies and fetches its scale, so pages can have any size and
// place. Eight lanes then copy each key. No other warp reads them, so there are no barriers.
//
// Only one step is on its way at a time. On an H100 that fills the memory bus: with two or three,
// 64 x 32,768 rows took longer.
#pragma once

#include "kernels/cuda/sm90/index/share.cuh"

namespace mla::sm90::indexer {

// As a matrix operand, a key is spread over a quad: lane c has chunks c and c + 4.
inline constexpr int kKeyChunks = kIndexKeyWidth / kChunkBytes;
inline constexpr int kLaneWords = kIndexKeyWidth / 4 / sizeof(uint32_t);

class KeyQueue {
 public:
  struct alignas(kWarpThreads* kChunkBytes) Stage {
    // Odd quads' keys have their halves swapped, so that two quads read from different banks.
    uint4 chunks[kWarpThreads][kKeyChunks];
    float scales[kWarpThreads];
  };

  __device__ KeyQueue(const ChooseRowsArgs& args, const Share& share, Lane lane, Stage& stage)
      : args_(args),
        share_(share),
        lane_(lane),
        stage_(stage),
        map_(args.maps[share.token]),
        policy_(CachePolicy(/*read_once=*/true)),
        page_(PageOf(0)) {}

  // Starts to copy a step's keys over those of the step before, and looks up the next one's page.
  __device__ void Fetch(uint32_t step) {
    constexpr int kCopyRows = kWarpThreads / kKeyChunks;
    if (step == share_.steps) return;
    __syncwarp();  // Every lane has read the old keys.
    const portable::IndexKey key = portable::KeyAt(args_, map_, page_, FetchedRow(step));
    // Not a sum, part of which could stay in a uniform register: see CopyChunk.
    const uint32_t to = SharedAddress(stage_.chunks) ^ lane_.index * kChunkBytes;
#pragma unroll
    for (int quad = 0; quad < kWarpThreads / kCopyRows; ++quad) {
      const uintptr_t codes = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(key.codes),
                                          quad * kCopyRows + lane_.index / kKeyChunks);
      CopyChunk((to ^ quad % 2 * 4 * kChunkBytes) + quad * kCopyRows * kIndexKeyWidth,
                reinterpret_cast<const uint4*>(codes) + lane_.index % kKeyChunks, policy_);
    }
    CopyWord(SharedAddress(&stage_.scales[lane_.index]), key.scale);
    page_ = PageOf(step + 1);
  }

  // Waits for the keys. Returns the size of this lane's key's scale, whose sign is then in the
  // codes.
  __device__ float Await() {
    WaitForCopies();
    __syncwarp();  // The other lanes' copies have landed too.
    const float scale = stage_.scales[lane_.index];
    if (__any_sync(kAllLanes, scale < 0)) {
      auto* words = reinterpret_cast<uint32_t*>(stage_.chunks[lane_.index]);
#pragma unroll 1
      for (int i = 0; i < kIndexKeyWidth / 4; ++i) {
        words[i ^ lane_.index] ^= scale < 0 ? 0x80808080 : 0;
      }
      __syncwarp();
    }
    return fabsf(scale);
  }

  // This lane's part of the key of lane `member` of its quad.
  __device__ void Read(uint32_t (&codes)[kLaneWords], int member) const {
    const uint4* key = stage_.chunks[4 * lane_.g() + member];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 chunk = key[lane_.index % kKeyChunks ^ 4 * half];
      codes[4 * half] = chunk.x;
      codes[4 * half + 1] = chunk.y;
      codes[4 * half + 2] = chunk.z;
      codes[4 * half + 3] = chunk.w;
    }
  }

  // This lane's. It can be past the token's end.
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

  const ChooseRowsArgs& args_;
  const Share share_;
  const Lane lane_;
  Stage& stage_;
  const RowMap map_;
  const uint64_t policy_;
  int32_t page_;  // Of the next step to fetch.
};

}  // namespace mla::sm90::indexer
