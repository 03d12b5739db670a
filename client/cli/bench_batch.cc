#include "client/cli/bench_batch.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>
#include <span>

#include "absl/strings/str_cat.h"
#include "client/cli/bench_index.h"
#include "client/lib/vectors.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/reference.h"

namespace mla::cli {
namespace {

constexpr float kBenchSoftmaxScale = 1.0f / 24;
constexpr int64_t kSharedRowsPerCall = 16384;
constexpr int64_t kIndexVectorBytes = kIndexVectorShape.query_bytes();

std::span<const uint8_t> BytesOf(const std::string& text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

std::vector<double> FirstValues(std::span<const uint8_t> bf16, size_t bytes) {
  return reference::Decode(DType::kBf16, bf16.first(std::min(bytes, bf16.size())), {});
}

std::vector<double> ValuesOf(const v1::Tensor& tensor, RowShape shape) {
  return reference::Decode(static_cast<DType>(tensor.dtype()), BytesOf(tensor.data()),
                           BytesOf(tensor.scales()), shape);
}

// For each query token of several calls, distinct positions in random order, and -1 where the
// sequence has too few. Together they name far more rows than a device's caches hold.
std::vector<int32_t> RandomLists(const BenchOptions& options) {
  if (options.listed_rows == 0) return {};
  const int64_t tokens = int64_t{options.batch} * options.query_tokens;
  const int64_t calls = (1 << 20) / (tokens * options.listed_rows) + 1;
  std::vector<int32_t> deck(std::max(options.kv_len, options.listed_rows), -1);
  std::iota(deck.begin(), deck.begin() + options.kv_len, 0);
  std::mt19937 generator(1);
  std::vector<int32_t> lists;
  for (int64_t token = 0; token < calls * tokens; ++token) {
    for (int i = 0; i < options.listed_rows; ++i) {
      std::swap(deck[i], deck[i + generator() % (deck.size() - i)]);
      lists.push_back(deck[i]);
    }
  }
  return lists;
}

}  // namespace

int64_t BenchBatch::PrefillRowsPerCall() const {
  const int64_t inline_rows = VectorsPerMessage(client_.limits()) * 2;  // Those are float32.
  return std::min<int64_t>(
      options_.kv_len, options_.transport == Transport::kShared ? kSharedRowsPerCall : inline_rows);
}

absl::Status BenchBatch::Prepare(const v1::GetInfoResponse& server, RandomVectors& vectors,
                                 Phase& phase) {
  server_ = server;
  shape_ = vectors.shape();
  const int64_t tokens = int64_t{options_.batch} * options_.query_tokens;
  const int64_t queries = tokens * options_.heads;
  const std::vector<int32_t> lists = RandomLists(options_);
  first_list_.assign(lists.begin(), lists.begin() + options_.listed_rows);
  lists_.set_dtype(v1::DTYPE_I32);
  const std::span<const std::byte> list_bytes = std::as_bytes(std::span(lists));
  lists_.mutable_data()->assign(reinterpret_cast<const char*>(list_bytes.data()),
                                list_bytes.size());
  if (options_.transport == Transport::kShared) {
    constexpr int64_t kPaddingBytes = 8 * 256;
    int64_t bytes =
        (RandomVectors::kVectors + PrefillRowsPerCall()) * vector_bytes() + kPaddingBytes;
    if (options_.connections == 0) {
      bytes += (tokens + queries) * vector_bytes() + queries * head_output_bytes() +
               std::ssize(list_bytes);
      const int64_t index_queries = options_.top_k > 0 ? tokens * options_.index_heads : 0;
      bytes +=
          (tokens + index_queries) * kIndexVectorBytes + index_queries * DataBytes(DType::kF32, 1);
    }
    MLA_ASSIGN_OR_RETURN(region_, client_.RegisterRegion(bytes, {.stop = phase.stop}));
  }
  MLA_RETURN_IF_ERROR(Prefill(vectors, phase));

  request_->set_row_width(shape_.key_width);
  request_->set_heads(options_.heads);
  request_->set_softmax_scale(kBenchSoftmaxScale);
  request_->set_return_times(true);
  *request_->mutable_query() = vectors.Take(queries);
  *request_->mutable_new_rows() = vectors.Take(tokens);
  first_query_ = FirstValues(BytesOf(request_->query().data()), options_.heads * vector_bytes());
  if (is_in_place()) {
    MLA_RETURN_IF_ERROR(MoveToRegion(*request_->mutable_new_rows()));
    MLA_RETURN_IF_ERROR(MoveToRegion(*request_->mutable_query()));
    MLA_RETURN_IF_ERROR(MoveToRegion(lists_));
    MLA_ASSIGN_OR_RETURN(output_, region_->Allocate(queries * head_output_bytes()));
    *request_->mutable_output_to() = output_->span();
  }
  MLA_RETURN_IF_ERROR(AddIndex(vectors));
  NextCall(layers_ - 1);  // For CheckAnswer.
  if (options_.connections == 0) return absl::OkStatus();
  region_.reset();  // The Decoder makes its own.
  MLA_ASSIGN_OR_RETURN(decoder_, BenchDecoder::Open(client_, options_, *request_));
  return absl::OkStatus();
}

absl::Status BenchBatch::AddIndex(RandomVectors& vectors) {
  if (server_.index_layers().empty()) return absl::OkStatus();
  const int64_t tokens = int64_t{options_.batch} * options_.query_tokens;
  new_index_keys_ = vectors.TakeIndexVectors(tokens);
  if (is_in_place()) MLA_RETURN_IF_ERROR(MoveToRegion(new_index_keys_));
  if (options_.top_k == 0) return absl::OkStatus();

  std::vector<float> weights(tokens * options_.index_heads);
  std::mt19937 generator(1);
  std::normal_distribution<float> normal;
  for (float& weight : weights) weight = normal(generator);
  v1::Index& index = *request_->mutable_index();
  index.set_heads(options_.index_heads);
  index.set_top_k(options_.top_k);
  *index.mutable_query() = vectors.TakeIndexVectors(std::ssize(weights));
  *index.mutable_weights() = MakeTensor(weights);
  first_index_query_ =
      FirstValues(BytesOf(index.query().data()), index.heads() * kIndexVectorBytes);
  first_index_weights_.assign(weights.begin(), weights.begin() + index.heads());
  if (!is_in_place()) return absl::OkStatus();
  MLA_RETURN_IF_ERROR(MoveToRegion(*index.mutable_query()));
  return MoveToRegion(*index.mutable_weights());
}

void BenchBatch::ListNextRows() {
  if (options_.listed_rows == 0) return;
  const size_t bytes =
      sizeof(int32_t) * options_.batch * options_.query_tokens * options_.listed_rows;
  v1::Tensor& listed = *request_->mutable_listed_rows();
  if (is_in_place()) {
    listed = lists_;
    listed.mutable_shared_data()->set_offset(lists_.shared_data().offset() + next_list_offset_);
    listed.mutable_shared_data()->set_bytes(bytes);
  } else {
    listed.set_dtype(lists_.dtype());
    listed.mutable_data()->assign(lists_.data(), next_list_offset_, bytes);
  }
  next_list_offset_ += bytes;
  next_list_offset_ %= is_in_place() ? lists_.shared_data().bytes() : lists_.data().size();
}

absl::Status BenchBatch::MoveToRegion(v1::Tensor& tensor) {
  MLA_ASSIGN_OR_RETURN(const SharedBuffer buffer, region_->Allocate(tensor.data().size()));
  std::ranges::copy(BytesOf(tensor.data()), buffer.bytes().begin());
  tensor = MakeTensor(tensor.dtype(), buffer);
  return absl::OkStatus();
}

absl::Status BenchBatch::Prefill(RandomVectors& vectors, Phase& phase) {
  const int64_t chunk = PrefillRowsPerCall();
  v1::Tensor cycle;  // In the region: enough vectors for a chunk to start anywhere in the cycle.
  if (region_) {
    cycle = vectors.Get(0, RandomVectors::kVectors + chunk);
    MLA_RETURN_IF_ERROR(MoveToRegion(cycle));
  }
  const auto next_rows = [&](int64_t count) {
    if (!region_) return vectors.Take(count);
    v1::Tensor rows = cycle;
    v1::RegionSpan& span = *rows.mutable_shared_data();
    span.set_offset(span.offset() + vectors.Advance(count) * vector_bytes());
    span.set_bytes(count * vector_bytes());
    return rows;
  };

  using Clock = std::chrono::steady_clock;
  std::chrono::duration<double> in_calls{};
  for (int i = 0; i < options_.batch; ++i) {
    const auto write = std::make_shared<v1::WriteKvRequest>();
    MLA_ASSIGN_OR_RETURN(*write->mutable_sequence_id(), sequences_.Create(phase.stop));
    write->set_row_width(shape_.key_width);
    for (int layer = 0; layer < layers_; ++layer) {
      write->set_layer(layer);
      for (int64_t first = 0; first < options_.kv_len; first += chunk) {
        const int64_t count = std::min(chunk, options_.kv_len - first);
        write->set_position(first);
        *write->mutable_rows() = next_rows(count);
        write->clear_index_keys();
        if (HasIndexKeys(server_, layer))
          *write->mutable_index_keys() = vectors.TakeIndexVectors(count);
        const Clock::time_point begin = Clock::now();
        MLA_RETURN_IF_ERROR(client_.WriteKv(write, {.stop = phase.stop}).status());
        in_calls += Clock::now() - begin;
        phase.done += count;
      }
    }
    v1::DecodeItem& item = *request_->add_items();
    item.set_sequence_id(write->sequence_id());
    item.set_query_tokens(options_.query_tokens);
    item.set_new_rows(options_.query_tokens);
    item.set_listed_rows(options_.listed_rows);
    item.set_position(options_.kv_len - options_.query_tokens);
  }
  const int64_t rows = int64_t{options_.batch} * layers_ * options_.kv_len;
  prefill_bytes_per_second_ = static_cast<double>(rows * vector_bytes()) / in_calls.count();
  return absl::OkStatus();
}

absl::StatusOr<v1::ReadKvResponse> BenchBatch::ReadStored(int position, int count,
                                                          const std::stop_token& stop) const {
  v1::ReadKvRequest read;
  read.set_sequence_id(request_->items(0).sequence_id());
  read.set_layer(layers_ - 1);
  read.set_position(position);
  read.set_count(count);
  read.set_row_width(shape_.key_width);
  read.set_return_index_keys(options_.top_k > 0);
  return client_.ReadKv(read, {.stop = stop});
}

absl::StatusOr<std::vector<int32_t>> BenchBatch::CheckedChoice(const v1::DecodeResponse& answer,
                                                               int visible,
                                                               const std::stop_token& stop) const {
  MLA_ASSIGN_OR_RETURN(std::vector<int32_t> chosen, ToPositions(answer.chosen_rows()));
  chosen.resize(options_.top_k, -1);
  MLA_ASSIGN_OR_RETURN(const v1::ReadKvResponse stored, ReadStored(0, visible, stop));
  MLA_RETURN_IF_ERROR(CheckChoice(chosen, first_index_query_, first_index_weights_,
                                  ValuesOf(stored.index_keys(), kIndexVectorShape)));
  return chosen;
}

absl::StatusOr<double> BenchBatch::CheckAnswer(const Call& call, const std::stop_token& stop) {
  const auto request = std::make_shared<v1::DecodeRequest>(*request_);
  if (request->has_index()) request->mutable_index()->set_return_rows(true);
  const int visible = options_.listed_rows > 0 ? 0 : std::min(options_.kv_len, 8192);
  for (int token = 0; visible > 0 && token < options_.query_tokens; ++token) {
    request->mutable_items(0)->add_visible_rows(visible);
  }
  MLA_ASSIGN_OR_RETURN(const auto answer, call(request));

  std::vector<double> rows;
  const auto append_rows = [&](int position, int count) {
    MLA_ASSIGN_OR_RETURN(const v1::ReadKvResponse stored, ReadStored(position, count, stop));
    std::ranges::copy(ValuesOf(stored.rows(), shape_), std::back_inserter(rows));
    return absl::OkStatus();
  };
  std::vector<int32_t> list = first_list_;
  if (request->has_index()) {
    MLA_ASSIGN_OR_RETURN(list, CheckedChoice(answer, visible, stop));
  }
  if (list.empty()) MLA_RETURN_IF_ERROR(append_rows(0, visible));
  for (const int32_t position : list) {
    if (position >= 0) MLA_RETURN_IF_ERROR(append_rows(position, 1));
  }
  const reference::Answer expected =
      reference::Attend(first_query_, rows, kBenchSoftmaxScale, shape_);
  std::span<const uint8_t> output = output_ ? output_->bytes() : BytesOf(answer.output().data());
  if (decoder_) output = decoder_->output();
  const double error = reference::WorstQueryError(
      FirstValues(output, options_.heads * head_output_bytes()), expected.output, shape_);
  if (error <= reference::kDefaultBound) return error;
  return absl::DataLossError(absl::StrCat("the server's answer is wrong: its error is ", error,
                                          ", above the bound of ", reference::kDefaultBound));
}

void BenchBatch::NextCall(int layer) {
  request_->set_layer(layer);
  if (HasIndexKeys(server_, layer)) {
    *request_->mutable_new_index_keys() = new_index_keys_;
  } else {
    request_->clear_new_index_keys();
  }
  ListNextRows();
}

void BenchBatch::NextToken() {
  for (v1::DecodeItem& item : *request_->mutable_items()) {
    item.set_position(item.position() + item.new_rows());
  }
}

}  // namespace mla::cli
