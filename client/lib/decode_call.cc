#include "decode_call.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "chain.h"
#include "connection.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/format.h"
#include "vectors.h"

namespace mla {
namespace {

// Of pieces that go side by side. The least was the fastest tried on an H100's host, at 64 items of
// 128 heads. The largest keeps a few of them well within the server's queue.
constexpr size_t kLeastLanePieceBytes = 1 << 20;
constexpr size_t kLargestLanePieceBytes = 16 << 20;
// More than one, so that a lane's first reply can travel while another's request does.
constexpr size_t kPiecesPerLane = 4;
// Of a reader's timeout. The rest is for the server to say that the rows did not come.
constexpr double kWaitingShare = 0.9;

std::span<std::byte> Resized(v1::Tensor& tensor, size_t bytes) {
  tensor.mutable_data()->resize(bytes);
  return std::as_writable_bytes(std::span(*tensor.mutable_data()));
}

void AddTimes(v1::CallTimes& sum, const v1::CallTimes& more) {
  sum.set_queue_seconds(sum.queue_seconds() + more.queue_seconds());
  sum.set_copy_in_seconds(sum.copy_in_seconds() + more.copy_in_seconds());
  sum.set_kernel_seconds(sum.kernel_seconds() + more.kernel_seconds());
  sum.set_copy_out_seconds(sum.copy_out_seconds() + more.copy_out_seconds());
  sum.set_server_seconds(sum.server_seconds() + more.server_seconds());
}

// Of one query token's queries and weights.
size_t TokenInputBytes(RowShape shape, const Decoder::Batch& batch) {
  const size_t bytes = batch.heads * VectorBytes(shape, batch.query.dtype);
  if (!batch.index) return bytes;
  return bytes + batch.index->heads *
                     (VectorBytes(kIndexVectorShape, batch.index->query.dtype) + sizeof(float));
}

}  // namespace

size_t TokenOutputBytes(RowShape shape, const Decoder::Batch& batch) {
  const size_t value_bytes = batch.output_dtype == v1::DTYPE_F32 ? sizeof(float) : sizeof(uint16_t);
  return size_t{batch.heads} * shape.value_width * value_bytes;
}

DecodeCall::DecodeCall(DecoderCore& core, const Decoder::Batch& batch, const CallOptions& options)
    : core_(core),
      batch_(batch),
      options_(options),
      token_result_bytes_{
          TokenOutputBytes(core_.shape, batch), batch.return_lse ? batch.heads * sizeof(float) : 0,
          batch.index && batch.index->return_rows ? batch.index->top_k * sizeof(int32_t) : 0} {
  const v1::Limits& server = core.client.limits();
  // Half of a message leaves ample room for the scales and the other fields.
  PieceLimits limits = {
      .token_bytes = std::accumulate(token_result_bytes_.begin(), token_result_bytes_.end(),
                                     TokenInputBytes(core_.shape, batch)),
      .piece_bytes = server.max_message_bytes() / 2,
      .max_items = server.max_items(),
      .max_query_tokens = std::max(1u, server.max_query_tokens())};
  size_t bytes = batch.listed_rows.size_bytes();
  for (const Decoder::Item& item : batch.items) {
    if (!item.sequence->is_reader() && item.new_rows > 0) {
      limits.row_bytes = VectorBytes(core_.shape, batch.new_rows.dtype) +
                         VectorBytes(kIndexVectorShape, batch.new_index_keys.dtype);
    }
    tokens_ += item.query_tokens;
    bytes += item.query_tokens * limits.token_bytes + item.new_rows * limits.row_bytes;
  }
  if (core.options.transport == Transport::kShared) {
    limits.piece_bytes = std::min(limits.piece_bytes, server.max_shared_bytes() / 4);
  } else if (core.options.connections > 1 && bytes >= kPiecesPerLane * kLeastLanePieceBytes) {
    lanes_ = core.options.connections;
    const size_t share = bytes / (lanes_ * kPiecesPerLane) + 1;
    limits.piece_bytes = std::min(limits.piece_bytes,
                                  std::clamp(share, kLeastLanePieceBytes, kLargestLanePieceBytes));
  }
  for (DecodePiece& piece : CutDecode(batch.items, limits)) pieces_.push_back({std::move(piece)});
}

absl::Status DecodeCall::Attempt() {
  const absl::Cleanup one_lane_from_now = [this] { lanes_ = 1; };
  for (const bool follows_writes : {false, true}) {
    std::vector<Piece*> due;
    for (Piece& piece : pieces_) {
      if (!piece.answered && piece.follows_writes == follows_writes) due.push_back(&piece);
    }
    if (lanes_ > 1 && due.size() > 1) MLA_RETURN_IF_ERROR(SendSideBySide(due));
    for (Piece* piece : due) {
      if (!piece->answered) MLA_RETURN_IF_ERROR(Send(*piece, 0));
    }
  }
  return absl::OkStatus();
}

void DecodeCall::ForgetAnswers() {
  for (Piece& piece : pieces_) piece.answered = false;
}

absl::Status DecodeCall::SendSideBySide(const std::vector<Piece*>& pieces) {
  const size_t lanes = std::min(lanes_, pieces.size());
  std::atomic<size_t> next = lanes;
  const auto drive = [&](size_t lane) {
    for (size_t index = lane; index < pieces.size(); index = next++) {
      absl::Status outcome = Send(*pieces[index], lane);
      if (outcome.ok()) continue;
      next = pieces.size();
      // Another lane may be refused, or reach another server, where the caller's own connection
      // works. So that one gets the rest, unless the time is up.
      return lane == 0 || absl::IsDeadlineExceeded(outcome) ? outcome : absl::OkStatus();
    }
    return absl::OkStatus();
  };
  // A thread costs little beside megabytes, and none is left to trouble a fork().
  std::vector<std::future<absl::Status>> drivers;
  drivers.reserve(lanes);
  for (size_t lane = 0; lane < lanes; ++lane) drivers.push_back(std::async(drive, lane));
  MakeRoomForResults();  // While the requests travel.
  absl::Status outcome;
  for (std::future<absl::Status>& driver : drivers) outcome.Update(driver.get());
  return outcome;
}

absl::Status DecodeCall::Send(Piece& piece, size_t lane) {
  if (is_cut()) core_.holdings.RenewIfDue(options_.stop);
  return core_.WithCarrier(
      [&](Carrier& carrier) {
        MLA_ASSIGN_OR_RETURN(Carrier::Answer answer,
                             carrier.Decode(RequestFor(piece), InputsOf(piece),
                                            ResultBytes(piece.tokens), options_));
        MLA_RETURN_IF_ERROR(Collect(piece, std::move(answer)));
        piece.answered = true;
        return absl::OkStatus();
      },
      lane);
}

Carrier::Inputs DecodeCall::InputsOf(const Piece& piece) const {
  const std::span listed = batch_.listed_rows.subspan(piece.first_listed_row, piece.listed_rows);
  Carrier::Inputs inputs = {
      .query = SomeVectors(core_.shape, batch_.query, piece.first_token * batch_.heads,
                           piece.tokens * batch_.heads),
      .new_rows = SomeVectors(core_.shape, batch_.new_rows, piece.first_new_row, piece.new_rows),
      .listed_rows = {v1::DTYPE_I32, std::as_bytes(listed)},
      .new_index_keys =
          SomeIndexVectors(batch_.new_index_keys, piece.first_new_row, piece.new_rows)};
  if (const std::optional<Decoder::Index>& index = batch_.index) {
    const size_t first = piece.first_token * index->heads;
    const size_t count = piece.tokens * index->heads;
    inputs.index_query = SomeIndexVectors(index->query, first, count);
    inputs.index_weights = TensorRef::F32(index->weights.subspan(first, count));
  }
  return inputs;
}

ByResult<size_t> DecodeCall::ResultBytes(size_t tokens) const {
  ByResult<size_t> bytes = token_result_bytes_;
  for (size_t& each : bytes) each *= tokens;
  return bytes;
}

absl::Status DecodeCall::Collect(Piece& piece, Carrier::Answer answer) {
  for (size_t result = 0; result < kDecodeResults; ++result) {
    if (answer.bytes(result).size() == piece.tokens * token_result_bytes_[result]) continue;
    return absl::InternalError("the reply's results are not of the size that was asked for");
  }
  piece.times = answer.response.times();
  if (!is_cut() && batch_.output_to.empty()) {
    response_ = std::move(answer).WholeResponse();
    return absl::OkStatus();
  }
  MakeRoomForResults();
  for (size_t result = 0; result < kDecodeResults; ++result) {
    const size_t offset = piece.first_token * token_result_bytes_[result];
    CopyBytes(answer.bytes(result), results_[result].subspan(offset));
  }
  return absl::OkStatus();
}

void DecodeCall::MakeRoomForResults() {
  std::call_once(room_made_, [this] {
    results_[kOutputResult] = batch_.output_to;
    for (size_t result = 0; result < kDecodeResults; ++result) {
      const size_t bytes = tokens_ * token_result_bytes_[result];
      if (results_[result].size() < bytes)
        results_[result] = Resized(MutableResultIn(response_, result), bytes);
    }
  });
}

v1::DecodeResponse DecodeCall::TakeResponse() {
  response_.mutable_output()->set_dtype(batch_.output_dtype == v1::DTYPE_F32 ? v1::DTYPE_F32
                                                                             : v1::DTYPE_BF16);
  if (batch_.return_lse) response_.mutable_lse()->set_dtype(v1::DTYPE_F32);
  if (token_result_bytes_[kChosenRowsResult] > 0)
    response_.mutable_chosen_rows()->set_dtype(v1::DTYPE_I32);
  if (batch_.return_times) {
    response_.mutable_times()->Clear();
    for (const Piece& piece : pieces_) AddTimes(*response_.mutable_times(), piece.times);
  }
  return std::move(response_);
}

v1::DecodeRequest DecodeCall::RequestFor(const Piece& piece) const {
  v1::DecodeRequest request;
  request.set_layer(batch_.layer);
  request.set_row_width(core_.shape.key_width);
  request.set_heads(batch_.heads);
  request.set_softmax_scale(batch_.softmax_scale);
  request.mutable_sinks()->Add(batch_.sinks.begin(), batch_.sinks.end());
  request.set_precision(batch_.precision);
  request.set_output_dtype(batch_.output_dtype);
  request.set_return_lse(batch_.return_lse);
  request.set_return_times(batch_.return_times);
  if (const std::optional<Decoder::Index>& index = batch_.index) {
    request.mutable_index()->set_heads(index->heads);
    request.mutable_index()->set_top_k(index->top_k);
    request.mutable_index()->set_return_rows(index->return_rows);
  }
  for (const ItemPart& part : piece.parts) AddItem(request, part);
  return request;
}

void DecodeCall::AddItem(v1::DecodeRequest& request, const ItemPart& part) const {
  const Decoder::Item& item = batch_.items[part.item];
  const DecoderCore::Record& record = DecoderCore::RecordOf(*item.sequence);
  const uint32_t position = record.lengths[batch_.layer];
  const uint32_t length = position + item.new_rows;
  v1::DecodeItem& added = *request.add_items();
  added.set_query_tokens(part.count);
  added.set_listed_rows(item.listed_rows);
  DecoderCore::Name(added, *item.sequence);
  if (record.is_reader) {
    added.set_wait_for_length(length);
    added.set_epoch(record.epoch);
    const std::chrono::duration<double> timeout =
        ClientConnection::Of(core_.client).Timeout(options_);
    request.set_max_wait_seconds(kWaitingShare * timeout.count());
  } else if (item.new_rows > 0 && part.first == 0) {
    DecoderCore::Stamp(added, *item.sequence);
    added.set_new_rows(item.new_rows);
    added.set_position(position);
  }

  const bool has_length = record.is_reader || added.new_rows() > 0;
  if (!IsChain(item.parents)) {
    added.mutable_parents()->Add(item.parents.begin(), item.parents.end());
  } else if (!item.visible_rows.empty()) {
    const auto visible = std::span(item.visible_rows).subspan(part.first, part.count);
    added.mutable_visible_rows()->Add(visible.begin(), visible.end());
  } else if (item.listed_rows == 0 && (!has_length || part.count < item.query_tokens)) {
    // Left to itself the server would take these for the last tokens over its own length, whether
    // that is longer or shorter than ours.
    for (size_t token = part.first; token < part.first + part.count; ++token) {
      added.add_visible_rows(length - std::min<size_t>(length, item.query_tokens - 1 - token));
    }
  }
}

}  // namespace mla
