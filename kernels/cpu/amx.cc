// The kernels for AMX, where one instruction multiplies 16 x 32 bf16 values by 32 x 16. A row then
// costs 34 cycles of arithmetic for 16 queries, and the limit is the traffic of memory and L2.
//
// Tile registers 0 to 3 hold sums, 4 the left operand, and 5 to 7 right operands.
#include <immintrin.h>

#include "kernels/cpu/target.h"

MLA_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,amx-tile,amx-bf16")

#include "kernels/cpu/attend.h"
#include "kernels/cpu/bf16_isa.h"

namespace mla::cpu {
namespace {

struct Amx : Bf16Isa {
  // The fastest of tiles of 64 to 256 rows and strips of 16 or 32, on Emerald Rapids.
  static constexpr int kTileRows = 64;
  static constexpr int kStripRows = 16;
  static constexpr int kDepthRows = 32;
  static constexpr int kGroupQueries = 128;
  static constexpr int kStepWords = 1;
};

constexpr int kRegisterBytes = 64;  // Of each of a register's 16 rows.

// The operand of ldtilecfg.
struct alignas(64) RegisterShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr RegisterShapes kShapes;

// GCC's tile loads do not tell the optimiser that they read memory.
void CommitStores() { asm volatile("" ::: "memory"); }

template <typename Isa>
class AmxProducts {
 public:
  AmxProducts() { _tile_loadconfig(&kShapes); }
  // A thread that holds tiles has 8 KB more to save at every switch.
  ~AmxProducts() { _tile_release(); }

  void Score(Panel<Isa>& panel, const Tile<Isa>& tile, int strip, Prefetcher& prefetcher) {
    constexpr int kKeyStride = sizeof(tile.buffer[0]);
    CommitStores();
    Prefetcher ahead = prefetcher;
    const uint16_t* keys = tile.rows[strip];
    _tile_zero(0);
    for (int c = 0; c < Isa::kKeyWidth; c += 32) {
      _tile_loadd(6, panel.queries[c / 2], kRegisterBytes);
      _tile_loadd(4, keys + c, kKeyStride);
      _tile_dpbf16ps(0, 4, 6);
      Prefetch<4>(ahead);
    }
    _tile_stored(0, panel.scores[strip], kRegisterBytes);
    prefetcher = ahead;
  }

  // A *patch* is the values of 32 rows and 64 columns, paired across rows. A tile's first pass
  // makes each patch just before it is needed. If no other pass follows, two places serve for all
  // patches, and they stay in L1.
  void Accumulate(Panel<Isa>& panel, int term, const Tile<Isa>& tile, Pass pass,
                  Prefetcher& prefetcher) {
    constexpr int kOutputStride = sizeof(panel.output[0]);
    const int depths = RoundUp(tile.count, Isa::kDepthRows) / Isa::kDepthRows;
    for (int pair = 0; pair < depths * 16; ++pair) {
      MLA_UNROLL
      for (int q = 0; q < kPanelQueries; ++q) {
        weights_[pair / 16][q][pair % 16] = panel.weights[term][pair][q];
      }
    }
    const int mask = pass.first && pass.last ? 1 : -1;
    Prefetcher ahead = prefetcher;
    if (pass.first) MakePatch(patches_[0], tile.rows, 0, ahead);

// Register numbers must be literals.
#define MLA_ACCUMULATE(sums, values)                \
  _tile_loadd(values, patch[sums], kRegisterBytes); \
  _tile_dpbf16ps(sums, 4, values);                  \
  Prefetch<5>(ahead)

    for (int column = 0, index = 0; column < Isa::kValueWidth; column += kPatchColumns) {
      float* output = &panel.output[0][column];
      CommitStores();
      _tile_loadd(0, output, kOutputStride);
      _tile_loadd(1, output + 16, kOutputStride);
      _tile_loadd(2, output + 32, kOutputStride);
      _tile_loadd(3, output + 48, kOutputStride);
      for (int depth = 0; depth < depths; ++depth) {
        const Patch& patch = patches_[index++ & mask];
        const bool wraps = depth + 1 == depths;
        const int next_column = wraps ? column + kPatchColumns : column;
        if (pass.first && next_column < Isa::kValueWidth) {
          const int next_row = wraps ? 0 : (depth + 1) * Isa::kDepthRows;
          MakePatch(patches_[index & mask], tile.rows + next_row, next_column, ahead);
        }
        CommitStores();
        _tile_loadd(4, weights_[depth], kRegisterBytes);
        MLA_ACCUMULATE(0, 5);
        MLA_ACCUMULATE(1, 6);
        MLA_ACCUMULATE(2, 7);
        MLA_ACCUMULATE(3, 5);
        CommitStores();  // The next stores reuse this patch.
      }
      _tile_stored(0, output, kOutputStride);
      _tile_stored(1, output + 16, kOutputStride);
      _tile_stored(2, output + 32, kOutputStride);
      _tile_stored(3, output + 48, kOutputStride);
    }
#undef MLA_ACCUMULATE
    prefetcher = ahead;
  }

 private:
  static constexpr int kPatchColumns = 64;
  static constexpr int kDepths = Isa::kTileRows / Isa::kDepthRows;
  using Register = uint32_t[16][16];
  using Patch = Register[kPatchColumns / 16];

  [[gnu::always_inline]] static void MakePatch(Patch& patch, const uint16_t* const* rows,
                                               int column, Prefetcher& prefetcher) {
    for (int pair = 0; pair < Isa::kDepthRows / 2; ++pair, rows += 2) {
      Prefetch<2>(prefetcher);
      typename Isa::Floats vectors[4];
      Isa::LoadValues(vectors, rows, column);
      Isa::LoadValues(vectors + 2, rows, column + 32);
      MLA_UNROLL
      for (int v = 0; v < 4; ++v) Store(patch[v][pair], vectors[v]);
    }
  }

  template <int kLines>
  static void Prefetch(Prefetcher& prefetcher) {
    MLA_UNROLL
    for (int i = 0; i < kLines; ++i) prefetcher.Step();
  }

  alignas(64) Patch patches_[Isa::kValueWidth / kPatchColumns * kDepths];
  alignas(64) Register weights_[kDepths];
};

}  // namespace

constinit const KernelSet kAmx = DescribeKernels<Amx, AmxProducts>("amx", /*row_ns=*/200, &kAvx512);

}  // namespace mla::cpu

MLA_END_TARGET
