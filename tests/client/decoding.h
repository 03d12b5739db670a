// A fixture for mla::Decoder, over each transport. A row holds one *level* 576 times and queries
// are zero, so an output is the mean level of the rows seen, and its log-sum-exp tells their
// number.
#pragma once

#include <cmath>
#include <vector>

#include "kernels/rows/format.h"
#include "mla/decoder.h"
#include "tests/client/served.h"

namespace mla {

class Decoding : public Served, public testing::WithParamInterface<Transport> {
 protected:
  using Levels = std::vector<float>;
  struct Seen {  // By one query token.
    int rows;
    float mean;
  };

  std::vector<std::string> ServerFlags() const override {
    return {"--allow-shared-memory=true", "--layers=2", "--listen=" + Socket("server")};
  }

  void TearDown() override {
    if (client_) {
      EXPECT_TRUE(Eventually([&] { return client_->GetInfo()->sequences() == 0; }));
    }
    Served::TearDown();
  }

  static std::string Socket(const char* name) {
    return "unix:" + std::filesystem::absolute(name).string();
  }

  // Its prefills go two float32 rows at a time.
  static Decoder Open(const std::string& target, int retry_ms = 60'000) {
    return Decoder::Open(Client::Connect(target).value(),
                         {.transport = GetParam(),
                          .retry_time = std::chrono::milliseconds(retry_ms),
                          .chunk_bytes = 2 * kRowValues * sizeof(float)})
        .value();
  }

  static std::vector<float> Rows(const Levels& levels) {
    std::vector<float> rows;
    for (const float level : levels) rows.insert(rows.end(), kRowValues, level);
    return rows;
  }

  // Of the bf16 rows that were read.
  static Levels LevelsOf(const absl::StatusOr<v1::Tensor>& rows) {
    const std::vector<float> values = ToFloats(rows.value()).value();
    Levels levels;
    for (size_t at = 0; at < values.size(); at += kRowValues) levels.push_back(values[at]);
    return levels;
  }

  static TrackedSequence Filled(const Decoder& decoder, const Levels& levels) {
    TrackedSequence sequence = decoder.Create().value();
    for (const uint32_t layer : {0, 1}) {
      EXPECT_EQ(sequence.Prefill(layer, TensorRef::F32(Rows(levels))), absl::OkStatus());
    }
    return sequence;
  }

  static absl::StatusOr<v1::DecodeResponse> Attend(const Decoder& decoder,
                                                   const std::vector<Decoder::Item>& items,
                                                   const Levels& new_levels = {},
                                                   uint32_t layer = 0,
                                                   const std::vector<int32_t>& listed = {},
                                                   const CallOptions& options = {}) {
    size_t tokens = 0;
    for (const Decoder::Item& item : items) tokens += item.query_tokens;
    const std::vector<uint16_t> query(tokens * kRowValues);
    return decoder.Decode({.layer = layer,
                           .heads = 1,
                           .softmax_scale = 1,
                           .items = items,
                           .query = TensorRef::Bf16(query),
                           .new_rows = TensorRef::F32(Rows(new_levels)),
                           .listed_rows = listed,
                           .return_lse = true},
                          options);
  }

  static testing::AssertionResult Saw(const absl::StatusOr<v1::DecodeResponse>& response,
                                      const std::vector<Seen>& tokens) {
    if (!response.ok()) return testing::AssertionFailure() << response.status();
    const std::vector<float> output = ToFloats(response->output()).value();
    const std::vector<float> lse = ToFloats(response->lse()).value();
    if (output.size() != tokens.size() * kLatentValues)
      return testing::AssertionFailure() << "size";
    for (size_t i = 0; i < output.size(); ++i) {
      const auto [rows, mean] = tokens[i / kLatentValues];
      const float count = std::round(std::exp(lse.at(i / kLatentValues)));
      if (count == static_cast<float>(rows) && std::abs(output[i] - mean) <= 0.006f * mean)
        continue;
      return testing::AssertionFailure()
             << "token " << i / kLatentValues << " saw " << count << " rows of mean " << output[i];
    }
    return testing::AssertionSuccess();
  }
};

inline std::string NameOfTransport(const testing::TestParamInfo<Transport>& info) {
  return std::array{"unary", "stream", "shm"}.at(static_cast<size_t>(info.param));
}

inline auto EachTransport() {
  return testing::Values(Transport::kUnary, Transport::kStream, Transport::kShared);
}

}  // namespace mla
