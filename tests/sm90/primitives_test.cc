// Each sm90 primitive alone, on the GPU, against plain arithmetic on the host.
#include <cmath>
#include <cstring>
#include <random>

#include "kernels/device_memory.h"
#include "kernels/rows/codec.h"
#include "tests/kernels/devices.h"
#include "tests/sm90/probes.h"

namespace mla::sm90::test {
namespace {

using Bytes = std::vector<uint8_t>;

constexpr Type kTypes[] = {Type::kBf16, Type::kF16, Type::kE4m3};

int SizeOf(Type type) { return type == Type::kE4m3 ? 1 : 2; }

// Small integers, so that every type holds them and every sum is exact.
std::vector<float> Integers(int count, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<int>(random() % 9) - 4;
  return values;
}

void Append(Bytes& bytes, Type type, const std::vector<float>& integers) {
  for (const float value : integers) {
    // An f16 has a float's sign, and its exponent and mantissa less a difference in bias.
    const uint32_t f16 = BitsOf(value * 0x1p-112f) >> 13 | BitsOf(value) >> 31 << 15;
    const uint16_t code = type == Type::kBf16  ? FloatToBf16(value)
                          : type == Type::kF16 ? f16
                                               : FloatToFp8(value);
    bytes.push_back(code);
    if (SizeOf(type) == 2) bytes.push_back(code >> 8);
  }
}

class Primitives : public mla::test::DeviceTest {
 protected:
  // Leaves the probe's result in `out_`.
  template <typename Probe>
  absl::Status Run(Probe probe, const Bytes& in, size_t out_bytes) {
    MLA_ASSIGN_OR_RETURN(const Buffer from, Upload(*device_, in));
    MLA_ASSIGN_OR_RETURN(const Buffer to, AllocatePoisoned(*device_, out_bytes));
    if (!probe(device_->stream(), from.get(), to.get())) return absl::InternalError("no launch");
    MLA_ASSIGN_OR_RETURN(out_, Download<uint8_t>(*device_, to.get(), out_bytes));
    return absl::OkStatus();
  }

  float F32At(size_t byte) const { return LoadF32(&out_[byte]); }
  float F16At(size_t byte) const { return F16ToFloat(LoadU16(&out_[byte])); }
  float Bf16At(size_t byte) const { return Bf16ToFloat(LoadU16(&out_[byte])); }

  // Whether `out_` is the [64][columns] product of a(row, k) and b(k, column).
  template <typename A, typename B>
  ::testing::AssertionResult IsProduct(int columns, int depth, A a, B b) const {
    for (int i = 0; i < 64 * columns; ++i) {
      float sum = 0;
      for (int k = 0; k < depth; ++k) sum += a(i / columns, k) * b(k, i % columns);
      if (F32At(4 * i) != sum) {
        return ::testing::AssertionFailure() << i << " is " << F32At(4 * i) << ", not " << sum;
      }
    }
    return ::testing::AssertionSuccess();
  }

  Bytes out_;
};

TEST_P(Primitives, ProductsOfLines) {
  for (const Type type : kTypes) {
    const int depth = 128 / SizeOf(type);
    const std::vector<float> a = Integers(64 * depth, 1);
    const std::vector<float> b = Integers(64 * depth, 2);
    Bytes in;
    Append(in, type, a);
    Append(in, type, b);
    for (const int columns : {16, 32, 64}) {
      for (const bool in_registers : {false, true}) {
        const auto probe = [&](Stream stream, const uint8_t* from, uint8_t* to) {
          return MultiplyLines(stream, type, columns, in_registers, from, to);
        };
        ASSERT_EQ(Run(probe, in, 64 * columns * sizeof(float)), absl::OkStatus());
        EXPECT_TRUE(IsProduct(
            columns, depth, [&](int row, int k) { return a[row * depth + k]; },
            [&](int k, int column) { return b[column * depth + k]; }))
            << static_cast<int>(type) << ", " << columns << " columns, " << in_registers;
      }
    }
  }
}

TEST_P(Primitives, ProductsWithValuesAsTheyAreStored) {
  for (const auto& product : {std::pair{Type::kBf16, 128},
                              {Type::kF16, 128},
                              {Type::kBf16, 256},
                              {Type::kF16, 256},
                              {Type::kE4m3, 256}}) {
    const Type type = product.first;
    const int columns = product.second;
    const int line = 128 / SizeOf(type);
    const std::vector<float> weights = Integers(64 * line, 3);
    const std::vector<float> values = Integers(64 * columns, 4);
    Bytes in;
    Append(in, type, weights);
    Append(in, type, values);
    const auto probe = [&](Stream stream, const uint8_t* from, uint8_t* to) {
      return MultiplyValues(stream, type, columns, from, to);
    };
    ASSERT_EQ(Run(probe, in, sizeof(float) * 64 * columns), absl::OkStatus());
    // As TransposeCodes says.
    const auto row_at = [&](int k) {
      return type == Type::kE4m3 ? k / 16 * 16 + k / 4 % 4 * 2 + k % 2 + k / 2 % 2 * 8 : k;
    };
    EXPECT_TRUE(IsProduct(
        columns, 64, [&](int query, int k) { return weights[query * line + k]; },
        [&](int k, int column) { return values[row_at(k) * columns + column]; }))
        << static_cast<int>(type) << " at " << columns;
  }
}

TEST_P(Primitives, EveryFp8CodeIsWidenedExactly) {
  Bytes in(16 * kProbeThreads);
  for (size_t i = 0; i < in.size(); ++i) in[i] = i / 16 * 4 + i % 16;
  ASSERT_EQ(Run(WidenFp8, in, 48 * kProbeThreads), absl::OkStatus());
  for (size_t i = 0; i < in.size(); ++i) {
    const float value = Fp8ToFloat(in[i]);
    const size_t own = i / 16 * 48;
    const float wide = F16At(own + i % 16 * 2);
    if (std::isnan(value)) {
      EXPECT_TRUE(std::isnan(wide));
      continue;
    }
    EXPECT_EQ(BitsOf(wide), BitsOf(value)) << "code " << int{in[i]};
    if (i % 16 < 4) {
      EXPECT_EQ(std::ldexp(double{Bf16At(own + 32 + i % 2 * 4 + i % 4 / 2 * 2)}, 120), value);
    }
  }
}

TEST_P(Primitives, EveryFp4CodeIsWidenedExactlyInEveryPlaceAndAtEveryScale) {
  const auto code = [](int thread, int i) { return (thread + i + i / 16) % 16u; };
  const auto largest = [](int thread) { return 100 + thread / 32 * 20; };
  const auto gap = [](int thread) { return thread % 32; };
  Bytes in(32 * kProbeThreads);
  for (int thread = 0; thread < kProbeThreads; ++thread) {
    for (int i = 0; i < 32; ++i) in[32 * thread + i / 2] |= code(thread, i) << i % 2 * 4;
    in[32 * thread + 16] = largest(thread) - gap(thread);
    in[32 * thread + 20] = largest(thread);
  }
  ASSERT_EQ(Run(WidenMxfp4, in, 96 * kProbeThreads), absl::OkStatus());
  for (int thread = 0; thread < kProbeThreads; ++thread) {
    const float scale = gap(thread) < 27 ? E8m0ToFloat(largest(thread) - gap(thread)) : 0;
    for (int i = 0; i < 32; ++i) {
      const float value = Fp4ToFloat(code(thread, i));
      EXPECT_EQ(F16At(96 * thread + 2 * i) * F32At(96 * thread + 80), value * scale) << thread;
      if (i < 8) {
        EXPECT_EQ(std::ldexp(double{Bf16At(96 * thread + 64 + i % 4 * 4 + i / 4 * 2)}, 126), value);
      }
    }
  }
}

TEST_P(Primitives, FloatsAreRoundedToNearestAndFp8Saturates) {
  std::mt19937 random(5);
  std::vector<float> values(4 * kProbeThreads);
  for (float& value : values) {
    value =
        std::ldexp(static_cast<int>(random() % 8191) - 4095, static_cast<int>(random() % 21) - 20);
  }
  Bytes in(values.size() * sizeof(float));
  std::memcpy(in.data(), values.data(), in.size());
  ASSERT_EQ(Run(Round, in, in.size()), absl::OkStatus());
  const auto bf16 = [&](size_t i) { return Bf16ToFloat(FloatToBf16(values[i])); };
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t own = i / 4 * 16;
    EXPECT_EQ(out_[own + i % 4], FloatToFp8(values[i])) << values[i];
    if (i % 4 >= 2) continue;
    EXPECT_EQ(Bf16At(own + 4 + i % 2 * 2), bf16(i));
    EXPECT_NEAR(F16At(own + 8 + i % 2 * 2), values[i], std::abs(values[i]) * 0x1p-11f);
    EXPECT_EQ(std::abs(Bf16At(own + 12 + i % 2 * 2)),
              std::max(std::abs(bf16(i)), std::abs(bf16(i + 2))));
  }
}

TEST_P(Primitives, TheCopyEngineFillsBothBlocksSlabsAndPadsRowsWithZeros) {
  constexpr int kRowBytes = kFp8Rows.data_bytes();
  Bytes in(67 * kRowBytes);
  std::ranges::generate(in, std::mt19937(6));
  ASSERT_EQ(Run(CopySlabsToPair, in, 2 * 2 * 64 * 128), absl::OkStatus());
  for (size_t i = 0; i < out_.size(); ++i) {
    const size_t byte = 384 + i / (64 * 128) % 2 * 128 + i % 128;
    ASSERT_EQ(out_[i], byte < kRowBytes ? in[(3 + i / 128 % 64) * kRowBytes + byte] : 0) << i;
  }
}

INSTANTIATE_TEST_SUITE_P(On, Primitives,
                         ::testing::Values(mla::test::Target{"cuda", "", KvFormat::kFp8}),
                         [](const auto&) { return "cuda"; });

}  // namespace
}  // namespace mla::sm90::test
