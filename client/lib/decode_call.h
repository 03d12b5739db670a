// One Decoder::Decode on its way: its pieces, which of them have been answered, and the results.
#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "decoder_core.h"
#include "pieces.h"

namespace mla {

// No piece changes a sequence's record, so rows that only some pieces wrote are never used. Pieces
// that write name different sequences, and those that need their rows wait until all are answered.
class DecodeCall {
 public:
  enum class ResultsIn { kResponse, kLoan };

  // The batch has been checked.
  DecodeCall(DecoderCore& core, const Decoder::Batch& batch, ResultsIn results_in,
             const CallOptions& options);

  // Sends the pieces that have no answer yet. Only the first attempt uses several connections.
  absl::Status Attempt();
  // Makes the next attempt send every piece.
  void ForgetAnswers();
  bool is_cut() const { return pieces_.size() > 1; }

  // These are for when an attempt has succeeded. The first is for kResponse, the next two for
  // kLoan.
  v1::DecodeResponse TakeResponse();
  const Lender::Loan& loan() const { return loan_; }
  std::span<std::byte> place(DecodeResult result) const { return places_[result]; }
  v1::CallTimes Times() const;

 private:
  struct Piece : DecodePiece {
    bool answered = false;
    v1::CallTimes times;
  };

  // Sends pieces over all the lanes at once. It may leave some unanswered, and still succeed.
  absl::Status SendSideBySide(const std::vector<Piece*>& pieces);
  // Threads may send different pieces at once.
  absl::Status Send(Piece& piece, size_t lane);
  v1::DecodeRequest RequestFor(const Piece& piece) const;
  void AddItem(v1::DecodeRequest& request, const ItemPart& part) const;
  Carrier::Tensors TensorsOf(const Piece& piece) const;
  // The piece's share of a result's place.
  std::span<std::byte> PlaceOf(const Piece& piece, size_t result) const;
  absl::Status Collect(Piece& piece, v1::DecodeResponse& reply,
                       const ByResult<std::span<const std::byte>>& results);
  // Moves the places to a new loan, unless they have one that no earlier attempt can write to.
  absl::Status RenewLoan();
  // Gives each result that has no place one in the response. Any thread may call, at any time.
  void MakeRoomInResponse();

  DecoderCore& core_;
  const Decoder::Batch& batch_;
  const ResultsIn results_in_;
  const CallOptions& options_;
  const ByResult<size_t> token_result_bytes_;  // 0 for one that is not asked for.
  size_t tokens_ = 0;
  size_t lanes_ = 1;
  std::vector<Piece> pieces_;
  std::once_flag room_made_;
  ByResult<std::span<std::byte>> places_;  // Where the whole batch's results go.
  Lender::Loan loan_;
  v1::DecodeResponse response_;
};

// Of one query token's output.
size_t TokenOutputBytes(RowShape shape, const Decoder::Batch& batch);

}  // namespace mla
