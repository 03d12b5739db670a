// The indexer of the C interface. tests/kernels has the choice's own edges.
#include <cstring>
#include <numeric>

#include "kernels/rows/index_reference.h"
#include "tests/c_api/fixture.h"

namespace mla::c_api {
namespace {

// Three items of two tokens, over a cache in DeepGEMM's layout with a gap after each page.
class ChoiceTest : public BackendTest {
 protected:
  static constexpr int kItems = 3, kTokens = 2, kHeads = 5, kTopK = 24;
  static constexpr int kPages = 9, kPageTokens = 16, kColumns = 7;
  static constexpr int kCodeBytes = kPageTokens * kIndexKeyWidth;
  static constexpr int kPageBytes = kCodeBytes + 4 * kPageTokens + 32;

  void SetUp() override {
    BackendTest::SetUp();
    if (device_ == nullptr) return;
    const EncodedRows keys = EncodeRows(KvFormat::kFp8, Normal(kPages * kCodeBytes), kIndexKeyRows);
    keys_ = reference::Decode(DType::kFp8, keys.data, keys.scales, kIndexKeyRows);
    std::vector cache(kPages * kPageBytes, kPoison);
    for (int page = 0; page < kPages; ++page) {
      std::memcpy(&cache[page * kPageBytes], &keys.data[page * kCodeBytes], kCodeBytes);
      std::memcpy(&cache[page * kPageBytes + kCodeBytes], &keys.scales[page * 4 * kPageTokens],
                  4 * kPageTokens);
    }
    const EncodedRows query =
        EncodeRows(KvFormat::kBf16, Normal(weights_.size() * kIndexKeyWidth), kIndexKeyRows);
    query_ = reference::Decode(DType::kBf16, query.data);
    const uint8_t* pages = OnDevice(cache);
    args_ = {.struct_size = sizeof(args_),
             .items = kItems,
             .query_tokens = kTokens,
             .heads = kHeads,
             .columns = kColumns,
             .page_tokens = kPageTokens,
             .top_k = kTopK,
             .key_pages = kPages,
             .keys = pages,
             .key_page_bytes = kPageBytes,
             .key_scales = reinterpret_cast<const float*>(pages + kCodeBytes),
             .scale_page_bytes = kPageBytes,
             .query = OnDevice(query.data),
             .weights = OnDevice(weights_),
             .positions = Allocate<int32_t>(kItems * kTokens * kTopK),
             .slots = Allocate<int32_t>(kItems * kTokens * kTopK)};
    ASSERT_EQ(mla_choose_measure(handle_.get(), &args_, &args_.workspace_bytes), MLA_OK)
        << mla_last_error();
    args_.workspace = OnDevice(std::vector(args_.workspace_bytes + 64, kPoison));
  }

  std::vector<float> Normal(size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    return values;
  }

  mla_status Choose() {
    tables_.indices = OnDevice(table_);
    tables_.lengths = OnDevice(lengths_);
    return mla_choose_rows(handle_.get(), &args_, &tables_, device_->stream().native);
  }

  // `visible` has each token's rows, or -1 if its item is wrong.
  void Check(const std::vector<int>& visible, const std::vector<uint64_t>& hidden = {}) {
    ASSERT_EQ(Choose(), MLA_OK) << mla_last_error();
    std::vector<int32_t> positions(visible.size() * kTopK), slots = positions;
    std::vector<uint8_t> guard(64);
    Download(positions, args_.positions);
    Download(slots, args_.slots);
    Download(guard, static_cast<uint8_t*>(args_.workspace) + args_.workspace_bytes);
    EXPECT_THAT(guard, testing::Each(kPoison));
    for (size_t token = 0; token < visible.size(); ++token) {
      SCOPED_TRACE(testing::Message() << "token " << token);
      const auto slot_of = [&](int row) {
        const int32_t* pages = &table_[token / kTokens * tables_.indices_stride];
        return row < 0 ? row : pages[row / kPageTokens] * kPageTokens + row % kPageTokens;
      };
      std::vector<double> seen;
      for (int row = 0; row < visible[token]; ++row) {
        std::copy_n(&keys_[slot_of(row) * kIndexKeyWidth], kIndexKeyWidth,
                    std::back_inserter(seen));
      }
      const auto scores = reference::ScoreKeys(
          std::span(query_).subspan(token * kHeads * kIndexKeyWidth, kHeads * kIndexKeyWidth), {},
          std::span(weights_).subspan(token * kHeads, kHeads), seen);
      const auto list = std::span(positions).subspan(token * kTopK, kTopK);
      if (visible[token] < 0) {
        ASSERT_EQ(std::ranges::count(list, -2), kTopK);
      } else {
        ASSERT_EQ(reference::JudgeChoice(list, scores, hidden.empty() ? 0 : hidden[token]),
                  absl::OkStatus());
      }
      for (int i = 0; i < kTopK; ++i) EXPECT_EQ(slots[token * kTopK + i], slot_of(list[i]));
    }
  }

  std::vector<double> keys_;
  std::vector<double> query_;
  const std::vector<float> weights_ = Normal(kItems * kTokens * kHeads);
  std::vector<int32_t> table_ = {8, 2, 6,  0,         3, 1, 7, INT32_MAX,  //
                                 4, 8, -1, INT32_MAX, 9, 9, 9, 9,          //
                                 5, 0, 1,  INT32_MIN, 9, 9, 9};
  std::vector<int32_t> lengths_ = {112, 17, 48};
  mla_step_tables tables_ = {.struct_size = sizeof(tables_), .indices_stride = kColumns + 1};
  mla_choose_args args_ = {};
};

TEST_P(ChoiceTest, FollowsEachMask) {
  Check({111, 112, 16, 17, 47, 48});
  args_.flags = MLA_STEP_NOT_CAUSAL;
  lengths_[1] = 0;
  Check({112, 112, 0, 0, 48, 48});
  const std::vector visible = {30, 100, 0, 0, 48, 25};
  const std::vector<uint64_t> hidden = {0xf0f0, ~uint64_t{0}, 1, 0, 0xffff'fff0, 2};
  tables_.visible_rows = OnDevice(visible);
  args_.hidden_rows = OnDevice(hidden);
  Check(visible, hidden);
}

TEST_P(ChoiceTest, TakesAStridedFloat32Query) {
  std::vector<float> heads_first(query_.size());
  for (size_t i = 0; i < query_.size(); ++i) {
    const size_t query = i / kIndexKeyWidth;
    const size_t place = query % kHeads * kItems * kTokens + query / kHeads;
    heads_first[place * kIndexKeyWidth + i % kIndexKeyWidth] = query_[i];
  }
  args_.query = OnDevice(heads_first);
  args_.query_dtype = MLA_DTYPE_F32;
  args_.query_strides = {4 * kIndexKeyWidth, 4 * kIndexKeyWidth * kItems * kTokens};
  Check({111, 112, 16, 17, 47, 48});
}

// The model faults at any read outside an allocation.
TEST_P(ChoiceTest, AWrongPageOrLengthSpoilsOnlyItsItem) {
  for (const int32_t page : {kPages, -1, INT32_MAX, INT32_MIN}) {
    table_[6] = table_[9] = page;
    Check({-1, -1, -1, -1, 47, 48});
  }
  table_[6] = table_[9] = 0;
  for (const int32_t length : {kColumns * kPageTokens + 1, -1, INT32_MAX}) {
    lengths_[0] = length;
    Check({-1, -1, 16, 17, 47, 48});
  }
  tables_.visible_rows = OnDevice(std::vector{1, 1, 17, 2, 49, 30});
  Check({-1, -1, 17, 2, -1, -1});
}

TEST_P(ChoiceTest, RefusesByName) {
  const auto refuses = [&]<typename Field>(Field& field, std::type_identity_t<Field> value,
                                           const std::string& message) {
    std::swap(field, value);
    EXPECT_EQ(Choose(), MLA_INVALID_ARGUMENT) << message;
    EXPECT_THAT(mla_last_error(), testing::StartsWith(message));
    field = value;
  };
  refuses(args_.struct_size, sizeof(args_) - 8, "struct_size is");
  refuses(args_.heads, 65, "heads is 65, expected 1 to 64");
  refuses(args_.items, -1, "items is -1");
  refuses(args_.top_k, 4097, "top_k is 4097, expected 1 to 4096");
  refuses(args_.page_tokens, 48, "page_tokens is 48, expected a power of two");
  refuses(args_.page_tokens, INT64_MIN, "page_tokens is -");
  refuses(args_.columns, (1 << 26) + 1, "columns is 67108865, expected 1 to 67108864");
  refuses(args_.key_pages, 1 << 27, "key_pages is 134217728");
  refuses(args_.keys, nullptr, "keys is NULL");
  refuses(args_.key_scales, nullptr, "key_scales is NULL");
  refuses(args_.key_page_bytes, kCodeBytes - 16, "key_page_bytes is 2032, expected 2048 to");
  refuses(args_.key_page_bytes, kCodeBytes + 4,
          "key_page_bytes is 2052, expected a multiple of 16");
  refuses(args_.scale_page_bytes, 60, "scale_page_bytes is 60, expected 64 to");
  refuses(args_.query, nullptr, "query is NULL");
  refuses(args_.query_dtype, 4, "query_dtype is 4");
  refuses(args_.weights, nullptr, "weights is NULL");
  refuses(args_.flags, MLA_STEP_SPARSE, "flags is 1");
  refuses(args_.workspace_bytes, args_.workspace_bytes - 1, "workspace_bytes is");
  refuses(tables_.indices_stride, -1, "indices_stride is -1");
  args_.positions = nullptr;
  refuses(args_.slots, nullptr, "slots is NULL");
  EXPECT_EQ(Choose(), MLA_OK) << mla_last_error();
  EXPECT_EQ(device_->Synchronize(device_->stream()), absl::OkStatus());
}

MLA_ON_EVERY_BACKEND(ChoiceTest);

}  // namespace
}  // namespace mla::c_api
