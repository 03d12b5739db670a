#include "decode_call.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <numeric>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "bytes.h"
#include "chain.h"
#include "connection.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/format.h"
#include "vectors.h"

namespace mla {
namespace {

// Of pieces that go side by side: the fastest tried on an H100's host, at 64 items of 128 heads.
constexpr size_t kLeastLanePieceBytes = 1 << 20;
// Both ends pass each piece through the memory of the last, and so fault in few fresh pages. Of 0.5
// to 20 MiB, 4 and 8 took the least CPU time for an extend of 142 MB on a 2-core EPYC.
constexpr size_t kLargestInlinePieceBytes = 8 << 20;
// More than one, so that a lane's first reply can travel while another's request does.
constexpr size_t kPiecesPerLane = 4;
// Of a reader's timeout. The rest is for the server to say that the rows did not come.
constexpr double kWaitingShare = 0.9;

std::span<std::byte> Resized(v1::Tensor& tensor, size_t bytes) {
  ReserveBytes(*tensor.mutable_data(), bytes);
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

DecodeCall::DecodeCall(DecoderCore& core, const Decoder::Batch& batch, ResultsIn results_in,
                       const CallOptions& options)
    : core_(core),
      batch_(batch),
      results_in_(results_in),
      options_(options),
      token_result_bytes_{
          TokenOutputBytes(core_.shape, batch), batch.return_lse ? batch.heads * sizeof(float) : 0,
          batch.index && batch.index->return_rows ? batch.index->top_k * sizeof(int32_t) : 0} {
  places_[kOutputResult] = batch.output_to;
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
    limits.piece_bytes = std::min(
        limits.piece_bytes, std::clamp(share, kLeastLanePieceBytes, kLargestInlinePieceBytes));
  } else if (bytes > kMappedBytes) {
    limits.piece_bytes = std::min(limits.piece_bytes, kLargestInlinePieceBytes);
  }
  for (DecodePiece& piece : CutDecode(batch.items, limits)) pieces_.push_back({std::move(piece)});
}

absl::Status DecodeCall::Attempt() {
  const absl::Cleanup one_lane_from_now = [this] { lanes_ = 1; };
  if (results_in_ == ResultsIn::kLoan) MLA_RETURN_IF_ERROR(RenewLoan());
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
  MakeRoomInResponse();  // While the requests travel.
  absl::Status outcome;
  for (std::future<absl::Status>& driver : drivers) outcome.Update(driver.get());
  return outcome;
}

absl::Status DecodeCall::Send(Piece& piece, size_t lane) {
  if (is_cut()) core_.holdings.RenewIfDue(options_.stop);
  const auto collect = std::bind_front(&DecodeCall::Collect, this, std::ref(piece));
  return core_.WithCarrier(
      [&](Carrier& carrier) {
        return carrier.Decode(RequestFor(piece), TensorsOf(piece), options_, std::ref(collect));
      },
      lane);
}

Carrier::Tensors DecodeCall::TensorsOf(const Piece& piece) const {
  const std::span listed = batch_.listed_rows.subspan(piece.first_listed_row, piece.listed_rows);
  Carrier::Tensors tensors = {
      .query = SomeVectors(core_.shape, batch_.query, piece.first_token * batch_.heads,
                           piece.tokens * batch_.heads),
      .new_rows = SomeVectors(core_.shape, batch_.new_rows, piece.first_new_row, piece.new_rows),
      .listed_rows = {v1::DTYPE_I32, std::as_bytes(listed)},
      .new_index_keys =
          SomeIndexVectors(batch_.new_index_keys, piece.first_new_row, piece.new_rows)};
  if (const std::optional<Decoder::Index>& index = batch_.index) {
    const size_t first = piece.first_token * index->heads;
    const size_t count = piece.tokens * index->heads;
    tensors.index_query = SomeIndexVectors(index->query, first, count);
    tensors.index_weights = TensorRef::F32(index->weights.subspan(first, count));
  }
  for (size_t result = 0; result < kDecodeResults; ++result) {
    tensors.result_bytes[result] = piece.tokens * token_result_bytes_[result];
    // Not output_to, wherever it lies: the caller would keep that after an attempt was given up.
    if (loan_) tensors.result_places[result] = PlaceOf(piece, result);
  }
  return tensors;
}

std::span<std::byte> DecodeCall::PlaceOf(const Piece& piece, size_t result) const {
  const size_t token_bytes = token_result_bytes_[result];
  return places_[result].subspan(piece.first_token * token_bytes, piece.tokens * token_bytes);
}

absl::Status DecodeCall::Collect(Piece& piece, v1::DecodeResponse& reply,
                                 const ByResult<std::span<const std::byte>>& results) {
  for (size_t result = 0; result < kDecodeResults; ++result) {
    if (results[result].size() == piece.tokens * token_result_bytes_[result]) continue;
    return absl::InternalError("the reply's results are not of the size that was asked for");
  }
  piece.times = reply.times();
  piece.answered = true;
  if (!is_cut() && places_[kOutputResult].empty()) {  // The reply can serve as the response.
    for (size_t result = 0; result < kDecodeResults; ++result) {
      if (ResultIn(reply, result).data().size() == results[result].size()) continue;
      v1::Tensor& tensor = MutableResultIn(reply, result);
      tensor.clear_shared_data();
      AssignBytes(results[result], *tensor.mutable_data());
    }
    response_ = std::move(reply);
    return absl::OkStatus();
  }
  MakeRoomInResponse();
  for (size_t result = 0; result < kDecodeResults; ++result) {
    const std::span<std::byte> place = PlaceOf(piece, result);
    if (results[result].data() != place.data()) CopyBytes(results[result], place);
  }
  return absl::OkStatus();
}

absl::Status DecodeCall::RenewLoan() {
  Lender& lender = *core_.lender;
  if (loan_ && (!loan_->shared || lender.Locate(loan_->bytes))) return absl::OkStatus();
  size_t bytes = 0;
  for (const size_t each : token_result_bytes_) bytes += Lender::Aligned(tokens_ * each);
  MLA_ASSIGN_OR_RETURN(Lender::Loan loan, lender.LendToCaller(bytes, options_));
  std::span<std::byte> rest = loan->bytes;
  for (size_t result = 0; result < kDecodeResults; ++result) {
    const std::span<std::byte> place = rest.first(tokens_ * token_result_bytes_[result]);
    CopyBytes(places_[result], place);  // For the pieces that have been answered.
    places_[result] = place;
    rest = rest.subspan(Lender::Aligned(place.size()));
  }
  loan_ = std::move(loan);
  return absl::OkStatus();
}

void DecodeCall::MakeRoomInResponse() {
  std::call_once(room_made_, [this] {
    for (size_t result = 0; result < kDecodeResults; ++result) {
      const size_t bytes = tokens_ * token_result_bytes_[result];
      if (places_[result].size() < bytes)
        places_[result] = Resized(MutableResultIn(response_, result), bytes);
    }
  });
}

v1::CallTimes DecodeCall::Times() const {
  v1::CallTimes sum;
  for (const Piece& piece : pieces_) AddTimes(sum, piece.times);
  return sum;
}

v1::DecodeResponse DecodeCall::TakeResponse() {
  response_.mutable_output()->set_dtype(batch_.output_dtype == v1::DTYPE_F32 ? v1::DTYPE_F32
                                                                             : v1::DTYPE_BF16);
  if (batch_.return_lse) response_.mutable_lse()->set_dtype(v1::DTYPE_F32);
  if (token_result_bytes_[kChosenRowsResult] > 0)
    response_.mutable_chosen_rows()->set_dtype(v1::DTYPE_I32);
  if (batch_.return_times) *response_.mutable_times() = Times();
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
