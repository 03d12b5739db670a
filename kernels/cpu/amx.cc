// The kernels for AMX, where one instruction multiplies 16 x 32 bf16 values by 32 x 16. A row then
// costs 34 cycles of arithmetic for 16 queries, and a core's share of memory is the limit.
//
// Tile registers 0 to 3 hold sums, 4 and 5 left operands, and 6 and 7 right operands.
#include <immintrin.h>

#include "kernels/cpu/target.h"

MLA_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,amx-tile,amx-bf16")

#include "kernels/cpu/attend.h"
#include "kernels/cpu/bf16_isa.h"

namespace mla::cpu {
namespace {

struct Isa : Bf16Isa {
  static constexpr int kTileRows = 64;
  static constexpr int kStripRows = 32;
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

class AmxProducts {
 public:
  AmxProducts() { _tile_loadconfig(&kShapes); }
  // A thread that holds tiles has 8 KB more to save at every switch.
  ~AmxProducts() { _tile_release(); }

  // The values are paired here, once for all panels.
  void BeginStrip(const Tile<Isa>& tile, int strip, Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;
    for (int row = strip; row < strip + Isa::kStripRows; row += 2) {
      for (int c = 0; c < kLatentValues; c += 32) {
        ahead.Step();
        Isa::Floats pairs[2];
        Isa::LoadValues(pairs, &tile.rows[row], c);
        Store(values_[c / 16][row / 2], pairs[0]);
        Store(values_[c / 16 + 1][row / 2], pairs[1]);
      }
    }
    prefetcher = ahead;
  }

  void Score(Panel<Isa>& panel, const Tile<Isa>& tile, int strip, Prefetcher& prefetcher) {
    constexpr int kKeyStride = DataBytes(KvFormat::kBf16);
    CommitStores();
    Prefetcher ahead = prefetcher;
    const uint16_t* keys = tile.rows[strip];
    _tile_zero(0);
    _tile_zero(1);
    for (int c = 0; c < kRowValues; c += 32) {
      _tile_loadd(6, panel.queries[c / 2], kRegisterBytes);
      _tile_loadd(4, keys + c, kKeyStride);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(5, keys + 16 * kRowValues + c, kKeyStride);
      _tile_dpbf16ps(1, 5, 6);
      Prefetch<8>(ahead);
    }
    _tile_stored(0, panel.scores[strip], kRegisterBytes);
    _tile_stored(1, panel.scores[strip + 16], kRegisterBytes);
    prefetcher = ahead;
  }

  // The weights of both halves of the tile stay in registers 4 and 5.
  void Accumulate(Panel<Isa>& panel, int term, const Tile<Isa>& tile, Prefetcher& prefetcher) {
    constexpr int kOutputStride = sizeof(panel.output[0]);
    const bool both_halves = tile.count > Isa::kDepthRows;
    for (int pair = 0; pair < RoundUp(tile.count, Isa::kDepthRows) / 2; ++pair) {
      MLA_UNROLL
      for (int q = 0; q < kPanelQueries; ++q) weights_[q][pair] = panel.weights[term][pair][q];
    }
    CommitStores();
    Prefetcher ahead = prefetcher;
    _tile_loadd(4, &weights_[0][0], sizeof(weights_[0]));
    if (both_halves) _tile_loadd(5, &weights_[0][16], sizeof(weights_[0]));

// Register numbers must be literals.
#define MLA_ACCUMULATE(sums, block)                                \
  _tile_loadd(sums, output + (sums) * 16, kOutputStride);          \
  _tile_loadd(6, values_[(block) + (sums)][0], kRegisterBytes);    \
  _tile_dpbf16ps(sums, 4, 6);                                      \
  if (both_halves) {                                               \
    _tile_loadd(7, values_[(block) + (sums)][16], kRegisterBytes); \
    _tile_dpbf16ps(sums, 5, 7);                                    \
  }                                                                \
  Prefetch<10>(ahead)

    for (int block = 0; block < kLatentValues / 16; block += 4) {
      float* output = &panel.output[0][block * 16];
      MLA_ACCUMULATE(0, block);
      MLA_ACCUMULATE(1, block);
      MLA_ACCUMULATE(2, block);
      MLA_ACCUMULATE(3, block);
      _tile_stored(0, output, kOutputStride);
      _tile_stored(1, output + 16, kOutputStride);
      _tile_stored(2, output + 32, kOutputStride);
      _tile_stored(3, output + 48, kOutputStride);
    }
#undef MLA_ACCUMULATE
    prefetcher = ahead;
  }

 private:
  template <int kLines>
  static void Prefetch(Prefetcher& prefetcher) {
    MLA_UNROLL
    for (int i = 0; i < kLines; ++i) prefetcher.Step();
  }

  alignas(64) uint32_t values_[kLatentValues / 16][Isa::kTileRows / 2][16];
  alignas(64) uint32_t weights_[kPanelQueries][Isa::kTileRows / 2];
};

}  // namespace

constinit const KernelSet kAmx = SplitPass<Isa, AmxProducts>::Describe("amx", /*row_ns=*/80);

}  // namespace mla::cpu

MLA_END_TARGET
