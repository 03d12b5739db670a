// Each wave primitive alone: the model, the compiled code and the card against recorded vectors,
// and the last two against the model on random operands.
#include <cmath>
#include <cstring>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "kernels/base/status_macros.h"
#include "kernels/hip/gfx950/wave.h"
#include "kernels/rows/codec.h"
#include "tests/gfx950/fixtures.h"

namespace mla::gfx950 {
namespace {

struct Case {
  int probe;
  ProbeData data;  // With the right results.
};

// Spreads a hex string of all lanes' bytes over the lanes.
template <typename At>
void Deal(const std::string& hex, At at) {
  const std::string bytes = absl::HexStringToBytes(hex);
  const size_t each = bytes.size() / kLanes;
  for (int l = 0; l < kLanes; ++l) std::memcpy(at(l), &bytes[l * each], each);
}

Case ParseCase(const nlohmann::json& json) {
  std::string name = json["instruction"];
  for (const auto& [key, value] : json["params"].items()) {
    if (key == "lds_base") {
      EXPECT_EQ(value, kProbeLdsBase);
    } else {
      name += " " + key + "=" + value.dump();
    }
  }
  const Probe* probe = std::ranges::find(kProbes, name, &Probe::name);
  if (probe == std::end(kProbes)) throw std::runtime_error("no probe is called " + name);

  Case result = {static_cast<int>(probe - kProbes)};
  ProbeData& data = result.data;
  for (const auto& input : json["inputs"].items()) {
    const std::string& key = input.key();
    if (key == "lds" || key == "memory") {
      std::ranges::copy(absl::HexStringToBytes(input.value().get<std::string>()), data.image);
      continue;
    }
    Deal(input.value(), [&](int l) {
      ProbeLane& lane = data.lanes[l];
      if (key == "scale_a") return &lane.scale_a;
      if (key == "scale_b") return &lane.scale_b;
      if (key == "c") return &lane.c[0];
      return key == "b" || key == "scale" || key == "old" || key == "value" ? &lane.b[0]
                                                                            : &lane.a[0];
    });
  }
  Deal(json["output"], [&](int l) { return data.results[l]; });
  return result;
}

std::vector<Case> RecordedCases() {
  std::vector<Case> cases;
  for (const char* file : {"mfma", "lds", "convert", "lanes"}) {
    std::ifstream stream(absl::StrFormat("%s/%s.json", MLA_VECTORS_DIR, file));
    for (const nlohmann::json& json : nlohmann::json::parse(stream))
      cases.push_back(ParseCase(json));
  }
  return cases;
}

// Matrix operands are small multiples of a half, so that every order of summing is exact.
class RandomOperands {
 public:
  ProbeData For(const Probe& probe) {
    ProbeData data = {};
    for (uint8_t& byte : data.image) byte = random_();
    for (ProbeLane& lane : data.lanes) Fill(probe, lane);
    return data;
  }

 private:
  float Small() { return Fp4ToFloat(random_() % 16); }
  float Any(int binades) {
    return std::ldexp(1 + random_() % (1 << 23) * 0x1p-23f,
                      static_cast<int>(random_() % (2 * binades)) - binades);
  }
  float Signed(int binades) { return random_() % 2 == 0 ? Any(binades) : -Any(binades); }

  template <typename Byte>
  static uint32_t FourOf(Byte byte) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) word = word << 8 | byte();
    return word;
  }

  uint32_t MatrixWord(const Probe& probe, int side) {
    if (probe.primitive == Primitive::kMfmaBf16) {
      const uint32_t low = FloatToBf16(Small());
      return low | uint32_t{FloatToBf16(Small())} << 16;
    }
    if (probe.primitive == Primitive::kMfmaF16) {
      const float low = Small();
      return PackF16(low, Small());
    }
    if (probe.parameters[side] == kE2m1) return random_();
    return FourOf([&] { return FloatToFp8(Small()); });
  }

  void Fill(const Probe& probe, ProbeLane& lane) {
    using enum Primitive;
    lane.a[0] = random_();
    lane.b[0] = random_();
    switch (probe.primitive) {
      case kMfmaBf16:
      case kMfmaF16:
      case kMfmaFp8:
      case kMfmaLong:
      case kMfmaScaled:
        for (uint32_t& word : lane.a) word = MatrixWord(probe, 0);
        for (uint32_t& word : lane.b) word = MatrixWord(probe, 1);
        for (uint32_t& word : lane.c) word = BitsOf(Small());
        lane.scale_a = FourOf([&] { return 126 + random_() % 3; });
        lane.scale_b = FourOf([&] { return 126 + random_() % 3; });
        // MXFP4 has no other way to say NaN.
        if (random_() % 32 == 0) lane.scale_a |= kE8m0Nan;
        break;
      case kFp8ToFloats:
      case kFp8ToF16:
      case kFp8ToBf16:  // No NaN, whose bits are not specified.
        lane.a[0] = FourOf([&] { return random_() % 127 + random_() % 2 * 128; });
        [[fallthrough]];
      case kFp4ToBf16:
        lane.b[0] = BitsOf(probe.primitive == kFp8ToF16 ? 1.0f : Any(20));
        break;
      case kFp4ToF16:
        lane.b[0] = BitsOf(Any(13));
        break;
      case kPackFp8:
      case kPackF16:
      case kPackBf16:
      case kExp2:
        lane.a[0] = BitsOf(Signed(6));
        lane.a[1] = BitsOf(Signed(8));
        break;
      case kLog2:
      case kReciprocal:
        lane.a[0] = BitsOf(Any(40));
        break;
      case kShuffle:
        lane.a[0] = random_() % (2 * kLanes) * 4;
        break;
      case kLdsLoadTransposed:
        lane.a[0] = random_() % (kProbeImageBytes / 8) * 8;
        break;
      case kLoadToLds:
      case kLoadToLdsFromBase:
        lane.a[0] = random_() % kLanes * probe.parameters[0];
        break;
      case kPickBytes:
        lane.a[1] = random_();
        lane.b[0] = FourOf([&] { return random_() % 2 == 0 ? kPickZero : random_() % 8; });
        break;
      case kSwap:
        break;
    }
  }

  std::mt19937 random_{1};
};

std::vector<Case> ModelledCases() {
  const std::unique_ptr<Gfx950Device> model = OpenModel();
  RandomOperands operands;
  std::vector<Case> cases;
  for (int i = 0; i < 8 * kProbeCount; ++i) {
    Case& added = cases.emplace_back(Case{i % kProbeCount, operands.For(kProbes[i % kProbeCount])});
    EXPECT_EQ(model->Probe(added.probe, added.data), absl::OkStatus());
  }
  return cases;
}

// Sources differ on what rounding to fp8 does with the other half, and with an overflow. No kernel
// depends on either, so a card may differ from the model there.
uint32_t BitsThatKernelsNeed(const Probe& probe, const ProbeLane& lane, int word) {
  if (probe.primitive != Primitive::kPackFp8) return UINT32_MAX;
  if (std::abs(FloatOf(lane.a[0])) > kFp8Max || std::abs(FloatOf(lane.a[1])) > kFp8Max) return 0;
  return word == 0 ? 0xffff : UINT32_MAX;
}

// The first difference of each primitive that has one, by its name. On a card, each side of an
// approximate function is within 1 ulp of the true value.
std::map<std::string, std::string> Differences(Gfx950Device& device, const std::vector<Case>& cases,
                                               bool on_card = false) {
  std::map<std::string, std::string> differences;
  for (const Case& expected : cases) {
    const Probe& probe = kProbes[expected.probe];
    ProbeData data = expected.data;
    if (const absl::Status status = device.Probe(expected.probe, data); !status.ok()) {
      differences.emplace(probe.name, status.ToString());
    }
    const bool approximate = probe.primitive == Primitive::kExp2 ||
                             probe.primitive == Primitive::kLog2 ||
                             probe.primitive == Primitive::kReciprocal;
    constexpr int kWords = kProbeResultWords;
    for (int i = 0; i < kLanes * kWords; ++i) {
      const uint32_t needed =
          on_card ? BitsThatKernelsNeed(probe, data.lanes[i / kWords], i % kWords) : UINT32_MAX;
      const int64_t actual = data.results[i / kWords][i % kWords] & needed;
      const int64_t right = expected.data.results[i / kWords][i % kWords] & needed;
      if (std::abs(actual - right) <= (approximate && on_card ? 2 : 0)) continue;
      // The bits of a NaN are not specified.
      const bool nans = std::isnan(FloatOf(actual)) && std::isnan(FloatOf(right));
      if (nans && probe.primitive == Primitive::kMfmaScaled) continue;
      differences.emplace(probe.name, absl::StrFormat("lane %d, dword %d is %08x, expected %08x",
                                                      i / kWords, i % kWords, actual, right));
      break;
    }
  }
  return differences;
}

using ::testing::IsEmpty;

TEST(Primitives, TheModelPassesTheVectorsBitForBit) {
  const std::vector<Case> cases = RecordedCases();
  EXPECT_EQ(cases.size(), 16);
  EXPECT_THAT(Differences(*OpenModel(), cases), IsEmpty());
}

TEST(Primitives, VectorsAndRandomOperandsEachExposeAWrongPrimitive) {
  const std::pair<model::Defects, const char*> defects[] = {
      {{.fp8_k_order = true}, "v_mfma_scale_f32_16x16x128_f8f6f4 fmt_a=4 fmt_b=0"},
      {{.transposed_read = true}, "ds_read_b64_tr_b8"},
      {{.shuffle = true}, "ds_bpermute_b32"}};
  for (const std::vector<Case>& cases : {RecordedCases(), ModelledCases()}) {
    for (const auto& [defect, name] : defects) {
      EXPECT_TRUE(Differences(*OpenModel({defect}), cases).contains(name)) << name;
    }
  }
}

TEST_F(Compiled, EachPrimitiveBecameTheRightInstruction) {
  EXPECT_THAT(Differences(*Open(), RecordedCases()), IsEmpty());
  EXPECT_THAT(Differences(*Open(), ModelledCases()), IsEmpty());
}

TEST(Primitives, TheCardAgreesWithTheModel) {
  const auto card = []() -> absl::StatusOr<std::unique_ptr<Gfx950Device>> {
    MLA_ASSIGN_OR_RETURN(HipApi api, LoadHip());
    return Gfx950Device::Create(std::move(api), "hip", "");
  }();
  const char* required = std::getenv("MLA_TEST_BACKEND");
  if (absl::IsUnavailable(card.status()) &&
      (required == nullptr || required != std::string("hip"))) {
    GTEST_SKIP() << card.status().message();
  }
  ASSERT_TRUE(card.ok()) << card.status();
  auto differences = Differences(**card, RecordedCases(), /*on_card=*/true);
  differences.merge(Differences(**card, ModelledCases(), /*on_card=*/true));
  for (const Probe& probe : kProbes) {
    const bool agrees = !differences.contains(probe.name);
    std::cout << absl::StrFormat("%-52s %s\n", probe.name,
                                 agrees ? "agrees" : differences.at(probe.name));
    EXPECT_TRUE(agrees) << probe.name;
  }
}

}  // namespace
}  // namespace mla::gfx950
