#include "tests/stress/witness.h"

#include <algorithm>

namespace mla::stress {
namespace {

constexpr int64_t kWitnessRows = 64;
constexpr int kWitnessHeads = 2;

}  // namespace

void Prefill(const Client& client, const RowPool& pool, const std::string& id, int64_t rows) {
  constexpr int64_t kChunkRows = 16 * RowPool::kRows;
  Must(client.CreateSequence(id));
  v1::WriteKvRequest request;
  request.set_sequence_id(id);
  for (int64_t position = 0; position < rows; position += kChunkRows) {
    request.set_position(position);
    if (const int64_t count = std::min(kChunkRows, rows - position);
        position == 0 || count < kChunkRows) {
      *request.mutable_rows() = pool.Stored(CountingRows(count));
    }
    Must(client.WriteKv(request));
  }
}

v1::DecodeRequest DecodeOf(const RowPool& pool, const std::string& id, int heads, int items) {
  v1::DecodeRequest request;
  request.set_heads(heads);
  request.set_softmax_scale(kSoftmaxScale);
  for (int i = 0; i < items; ++i) {
    v1::DecodeItem& item = *request.add_items();
    item.set_sequence_id(id);
    item.set_query_tokens(1);
  }
  *request.mutable_query() = pool.Queries(CountingRows(int64_t{heads} * items));
  return request;
}

Witness::Witness(const Server& server, Seconds pause)
    : client_(server.Connect()), pool_(KvFormat::kFp8, /*seed=*/0) {
  Prefill(client_, pool_, "witness", kWitnessRows);
  Must(client_.ReservePages("witness", kWitnessRows));  // So that it never moves to a host tier.
  thread_ = std::jthread([=, this](const std::stop_token& stop) { Run(stop, pause); });
}

Witness::Record Witness::Take() {
  Record taken;
  const auto take = [&] {
    const std::lock_guard lock(mutex_);
    if (!record_.seconds.empty()) taken = std::exchange(record_, {});
    return !taken.seconds.empty();
  };
  Require(Eventually(take), "the small caller gets no answer");
  return taken;
}

void Witness::Run(const std::stop_token& stop, Seconds pause) {
  const v1::DecodeRequest request = DecodeOf(pool_, "witness", kWitnessHeads);
  for (; !stop.stop_requested(); std::this_thread::sleep_for(pause)) {
    const Clock::time_point start = Clock::now();
    int64_t retries = 0;
    absl::StatusOr<v1::DecodeResponse> reply = client_.Decode(request);
    for (; IsShed(reply.status()) && SecondsSince(start) < 30; ++retries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      reply = client_.Decode(request);
    }
    const double seconds = SecondsSince(start);
    Require(reply.ok(), "the small caller got ", reply.status().ToString());
    Require(pool_.Attends(CountingRows(kWitnessHeads), CountingRows(kWitnessRows), kSoftmaxScale,
                          BytesOf(reply->output().data()), {}),
            "the small caller got a wrong answer");
    const std::lock_guard lock(mutex_);
    record_.seconds.push_back(seconds);
    record_.retries += retries;
  }
}

}  // namespace mla::stress
