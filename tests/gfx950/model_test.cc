// The model itself: what it rejects, what it counts, and its speed.
#include <ctime>

#include "kernels/hip/gfx950/lanes.h"
#include "kernels/hip/sim/machine.h"
#include "tests/gfx950/fixtures.h"

namespace mla::gfx950 {
namespace {

constexpr int kToyBytes = 16384;

// Runs `kernel` on two waves, with kToyBytes of LDS and of zeroed memory. Returns its fault.
class Toy {
 public:
  std::string Run(void (*kernel)(uint8_t* memory)) {
    std::fill_n(data_, kToyBytes, 0);
    const Arguments arguments = {kernel, data_};
    const auto body = [](const void* args) {
      const auto& [function, memory] = *static_cast<const Arguments*>(args);
      function(memory);
    };
    return MessageOf(model::Machine(memory_, {.counters = &counters})
                         .Launch({"toy", 0, 2 * kLanes, kToyBytes}, body, 1, &arguments));
  }

  uint32_t Word(int index) const { return reinterpret_cast<const uint32_t*>(data_)[index]; }

  model::Counters counters;

 private:
  struct Arguments {
    void (*kernel)(uint8_t*);
    uint8_t* memory;
  };

  model::GlobalMemory memory_;
  uint8_t* data_ = static_cast<uint8_t*>(memory_.Allocate(kToyBytes));
};

std::string FaultOf(void (*kernel)(uint8_t*)) { return Toy().Run(kernel); }
bool InFirstWave() { return ThreadIndex() < kLanes; }
int OwnDword() { return 4 * ThreadIndex(); }
int OtherWavesDword() { return OwnDword() ^ 4 * kLanes; }
int OwnPiece() { return ThreadIndex() / kLanes * 4 * kLanes; }

TEST(Model, RejectsAccessesOutOfRange) {
  const auto rejected = HasSubstr("out-of-range");
  EXPECT_EQ(FaultOf([](uint8_t* m) { Load<uint32_t>(m + kToyBytes - 4); }), "");
  EXPECT_THAT(FaultOf([](uint8_t* m) { Load<uint32_t>(m + kToyBytes); }), rejected);
  EXPECT_THAT(FaultOf([](uint8_t* m) { Store(m - 4, 1); }), rejected);
  EXPECT_THAT(FaultOf([](uint8_t* m) { LoadToLds<16>(0, m + kToyBytes); }), rejected);
  EXPECT_THAT(FaultOf([](uint8_t* m) { LoadToLds<16>(kToyBytes - 1008, m); }), rejected);
  EXPECT_THAT(FaultOf([](uint8_t*) { LdsLoad<uint32_t>(kToyBytes); }), rejected);
  EXPECT_THAT(FaultOf([](uint8_t*) { LdsStore(-4, 1); }), rejected);
}

TEST(Model, RejectsMisalignedAccesses) {
  const auto rejected = HasSubstr("misaligned");
  EXPECT_THAT(FaultOf([](uint8_t* m) { Load<Regs<4>>(m + 8); }), rejected);
  EXPECT_THAT(FaultOf([](uint8_t* m) { Store(m + 2, 1); }), rejected);
  EXPECT_THAT(FaultOf([](uint8_t* m) { LoadToLds<16>(0, m + 4); }), rejected);
  EXPECT_THAT(FaultOf([](uint8_t* m) { LoadToLds<16>(8, m); }), rejected);
  EXPECT_THAT(FaultOf([](uint8_t*) { LdsLoad<Regs<4>>(8); }), rejected);
  EXPECT_THAT(FaultOf([](uint8_t*) { LdsLoadTransposed<8>(4); }), rejected);
}

TEST(Model, RejectsDivergence) {
  EXPECT_THAT(FaultOf([](uint8_t*) {
                if (Lane() != 63) MfmaBf16({}, {}, {});
              }),
              HasSubstr("divergent collective"));
  const auto two_sites = [](uint8_t*) {
    if (Lane() < 32) return static_cast<void>(Swap<16>(0, 0));
    Swap<16>(0, 0);
  };
  EXPECT_THAT(FaultOf(two_sites), HasSubstr("divergent collective"));
  EXPECT_THAT(FaultOf([](uint8_t*) {
                if (InFirstWave()) Barrier();
              }),
              HasSubstr("divergent barrier"));
  EXPECT_THAT(FaultOf([](uint8_t*) { Uniform(Lane()); }), HasSubstr("uniform value differs"));
  EXPECT_THAT(FaultOf([](uint8_t* m) { LoadToLds<4>(OwnDword(), m); }), HasSubstr("disagree"));
}

TEST(Model, RejectsRacesWhicheverWaveRunsFirst) {
  const auto rejected = HasSubstr("race with");
  EXPECT_THAT(FaultOf([](uint8_t*) { LdsStore(4 * Lane(), 1); }), rejected);
  EXPECT_THAT(FaultOf([](uint8_t*) {
                LdsStore(OwnDword(), 1, InFirstWave());
                LdsLoad<int>(OtherWavesDword());
              }),
              rejected);
  EXPECT_THAT(FaultOf([](uint8_t*) {
                LdsStore(OwnDword(), 1, !InFirstWave());
                LdsLoad<int>(OtherWavesDword());
              }),
              rejected);
  EXPECT_EQ(FaultOf([](uint8_t*) {
              LdsStore(OwnDword(), 1);
              Barrier();
              LdsLoad<int>(OtherWavesDword());
            }),
            "");
}

TEST(Model, AWaveMayLoadOverItsOwnReadsOnceItHasWaitedForThem) {
  EXPECT_EQ(FaultOf([](uint8_t* m) {
              LdsLoad<int>(OwnDword());
              WaitForReads();
              LoadToLds<4>(OwnPiece(), m);
              WaitForLoads<0>();
            }),
            "");
  EXPECT_THAT(FaultOf([](uint8_t* m) {
                if (InFirstWave()) LdsLoad<int>(OtherWavesDword());
                WaitForReads();
                if (!InFirstWave()) LoadToLds<4>(OwnPiece(), m);
              }),
              HasSubstr("race with a read"));
}

TEST(Model, ALoadLandsOnlyAtItsWaitAndIsSharedOnlyByABarrier) {
  EXPECT_THAT(FaultOf([](uint8_t* m) {
                LoadToLds<4>(OwnPiece(), m);
                Barrier();
                LdsLoad<int>(OwnDword());
              }),
              HasSubstr("no wait has covered"));
  EXPECT_THAT(FaultOf([](uint8_t* m) {
                LoadToLds<4>(OwnPiece(), m);
                LoadToLds<4>(OwnPiece() + 512, m);
                WaitForLoads<1>();
                LdsLoad<int>(OwnDword());
                LdsLoad<int>(OwnDword() + 512);
              }),
              HasSubstr("no wait has covered at LDS address 512"));
  EXPECT_THAT(FaultOf([](uint8_t* m) {
                LoadToLds<4>(OwnPiece(), m);
                Barrier();
                WaitForLoads<0>();
                LdsLoad<int>(4 * Lane());
              }),
              HasSubstr("race with another wave's write"));
  EXPECT_THAT(FaultOf([](uint8_t* m) {
                LdsLoad<int>(OwnDword());
                LoadToLds<4>(OwnPiece(), m);
              }),
              HasSubstr("race with a read"));
  EXPECT_THAT(FaultOf([](uint8_t* m) { LoadToLds<4>(OwnPiece(), m); }), HasSubstr("in flight"));
}

TEST(Model, LdsStartsAsNan) {
  Toy toy;
  ASSERT_EQ(toy.Run([](uint8_t* m) { Store(m + OwnDword(), LdsLoad<uint32_t>(OwnDword())); }), "");
  for (int i = 0; i < 2 * kLanes; ++i) EXPECT_TRUE(std::isnan(FloatOf(toy.Word(i))));
}

// How many times as long as a conflict-free access the kernel's take.
int ConflictWays(void (*kernel)(uint8_t*)) {
  Toy toy;
  EXPECT_EQ(toy.Run(kernel), "");
  return toy.counters.lds_cycles / (toy.counters.lds_cycles - toy.counters.lds_conflict_cycles);
}

TEST(Model, CountsBankConflictsOfUnswizzledRows) {
  EXPECT_EQ(ConflictWays([](uint8_t*) { LdsLoad<uint32_t>(4 * Lane()); }), 1);
  EXPECT_EQ(ConflictWays([](uint8_t*) { LdsLoad<uint32_t>(0); }), 1);
  EXPECT_EQ(ConflictWays([](uint8_t*) { LdsLoad<uint32_t>(128 * Lane()); }), 32);
  EXPECT_EQ(ConflictWays([](uint8_t*) { LdsLoad<Regs<4>>(576 * Place().r + 16 * Place().g); }), 2);
  EXPECT_EQ(ConflictWays([](uint8_t*) { LdsLoad<Regs<4>>(288 * Place().r + 16 * Place().g); }), 1);
  EXPECT_EQ(ConflictWays(
                [](uint8_t*) { LdsLoadTransposed<8>(576 * (Lane() / 2 % 16) + 8 * (Lane() % 2)); }),
            4);
}

TEST(Model, DecodesSixteenHeadsOverAThousandRowsWithinASecond) {
  for (const Shape shape : kShapes) {
    if (!shape.narrow() || shape.precision != Precision::kDefault) continue;
    const test::Problem problem = ProblemFor(shape, {1024});
    const std::clock_t start = std::clock();
    EXPECT_EQ(Attempt(*OpenModel(), problem), absl::OkStatus());
#if !defined(__SANITIZE_ADDRESS__) && defined(NDEBUG)
    EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC) << NameOf(shape);
#else
    static_cast<void>(start);
#endif
  }
}

}  // namespace
}  // namespace mla::gfx950
