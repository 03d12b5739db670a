// The row writer of the C interface.
#include "kernels/rows/codec.h"
#include "tests/c_api/fixture.h"

namespace mla::c_api {
namespace {

using WriteTest = BackendTest;

TEST_P(WriteTest, StoresTheServicesBytesInItsSlotsAndNowhereElse) {
  constexpr int kPages = 3, kPageTokens = 4, kPageStride = 5, kSlots = kPages * kPageStride;
  const std::vector<int64_t> rows = {11, -1, 0, 5, 12, -2, (int64_t{1} << 32) + 1};
  std::vector<float> values(rows.size() * kRowValues);
  std::normal_distribution<float> normal;
  for (float& value : values) value = std::ldexp(normal(random_), int(random_() % 12));
  values[40] = NAN;
  values[2 * kRowValues + 570] = INFINITY;
  const float* source = OnDevice(values);

  for (const KvFormat format :
       {KvFormat::kBf16, KvFormat::kFp8, KvFormat::kMxfp4, KvFormat::kFlashMla}) {
    const int row_stride = DataBytes(format) + 16;
    const int scale_bytes = ScaleBytes(format);
    std::vector data(size_t(kSlots * row_stride), kPoison),
        scales(size_t(kSlots * scale_bytes), kPoison);
    mla_write_args args = {.struct_size = sizeof(args),
                           .count = 4,
                           .rows = source,
                           .rotary = source + kLatentValues,
                           .rows_dtype = MLA_DTYPE_F32,
                           .rows_stride = 4 * kRowValues,
                           .rotary_stride = 4 * kRowValues,
                           .slots = OnDevice(rows),
                           .slot_bytes = 8,
                           .skipped = OnDevice(std::vector{0}),
                           .kv_format = static_cast<int>(format),
                           .kv_pages = kPages,
                           .page_tokens = kPageTokens,
                           .kv_page_stride = kPageStride,
                           .kv = OnDevice(data),
                           .kv_row_stride = row_stride,
                           .kv_scales = OnDevice(scales),
                           .kv_scale_stride = scale_bytes};
    for (const int64_t count : {4, 7}) {
      args.count = count;
      ASSERT_EQ(mla_write_rows(handle_.get(), &args, device_->stream().native), MLA_OK)
          << mla_last_error();
      std::vector skipped = {-1};
      Download(skipped, args.skipped);
      EXPECT_EQ(skipped[0], count == 7);
    }

    std::vector actual_data = data, actual_scales = scales;
    Download(actual_data, args.kv);
    if (scale_bytes > 0) Download(actual_scales, args.kv_scales);
    for (const auto& [index, slot] : {std::pair(0, 13), {2, 0}, {3, 6}}) {
      StoreRow(format, &data[slot * row_stride], scales.data() + slot * scale_bytes, DType::kF32,
               reinterpret_cast<const uint8_t*>(&values[index * kRowValues]), nullptr);
    }
    EXPECT_TRUE(actual_data == data);
    EXPECT_EQ(actual_scales, scales);
  }
}

TEST_P(WriteTest, IndexKeysOnPagesThatHoldTheirScales) {
  constexpr int kPageTokens = 4, kPageBytes = kPageTokens * (kIndexKeyWidth + 4);
  const EncodedRows keys = RandomRows(KvFormat::kBf16, 3, kIndexKeyRows);
  std::vector expected(size_t{2 * kPageBytes}, kPoison), actual = expected;
  uint8_t* const pages = OnDevice(expected);
  mla_write_args args = {.struct_size = sizeof(args),
                         .count = 3,
                         .rows = OnDevice(keys.data),
                         .slots = OnDevice(std::vector{7, -1, 1}),
                         .slot_bytes = 4,
                         .kv_format = MLA_KV_FP8,
                         .kv_pages = 2,
                         .page_tokens = kPageTokens,
                         .kv = pages,
                         .kv_scales = pages + kPageTokens * kIndexKeyWidth,
                         .kv_scale_stride = 4,
                         .row_width = kIndexKeyWidth,
                         .kv_page_bytes = kPageBytes,
                         .scale_page_bytes = kPageBytes};
  const auto write = [&] {
    const mla_status status = mla_write_rows(handle_.get(), &args, device_->stream().native);
    return status == MLA_OK ? "" : mla_last_error();
  };
  ASSERT_STREQ(write(), "");
  Download(actual, pages);
  for (const auto& [index, page, offset] : {std::tuple(0, 1, 3), {2, 0, 1}}) {
    uint8_t* const start = &expected[page * kPageBytes];
    StoreRow(KvFormat::kFp8, start + offset * kIndexKeyWidth,
             start + kPageTokens * kIndexKeyWidth + 4 * offset, DType::kBf16,
             &keys.data[index * kIndexKeyRows.query_bytes()], nullptr, kIndexKeyRows);
  }
  EXPECT_EQ(actual, expected);

  args.scale_page_bytes = 18;
  EXPECT_STREQ(write(), "scale_page_bytes is 18, expected a multiple of 4 bytes");
  args.kv_page_bytes = 496;
  EXPECT_THAT(write(), testing::StartsWith("kv_page_bytes is 496, expected 512 to"));
  args.kv_format = MLA_KV_BF16;
  EXPECT_STREQ(write(), "kv_format is 1, expected MLA_KV_FP8 for index keys");
}

MLA_ON_EVERY_BACKEND(WriteTest);

}  // namespace
}  // namespace mla::c_api
