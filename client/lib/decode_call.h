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
  // The batch has been checked, and its writers have their revisions.
  DecodeCall(DecoderCore& core, const Decoder::Batch& batch, const CallOptions& options);

  // Sends the pieces that have no answer yet. Only the first attempt uses several connections.
  absl::Status Attempt();
  // Makes the next attempt send every piece.
  void ForgetAnswers();
  bool is_cut() const { return pieces_.size() > 1; }
  // Once an attempt has succeeded.
  v1::DecodeResponse TakeResponse();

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
  Carrier::Inputs InputsOf(const Piece& piece) const;
  ByResult<size_t> ResultBytes(size_t tokens) const;
  absl::Status Collect(Piece& piece, Carrier::Answer answer);
  // Any thread may call, any number of times.
  void MakeRoomForResults();

  DecoderCore& core_;
  const Decoder::Batch& batch_;
  const CallOptions& options_;
  const ByResult<size_t> token_result_bytes_;  // 0 for one that is not asked for.
  size_t tokens_ = 0;
  size_t lanes_ = 1;
  std::vector<Piece> pieces_;
  std::once_flag room_made_;
  ByResult<std::span<std::byte>> results_;  // Set with `room_made_`.
  v1::DecodeResponse response_;
};

// Of one query token's output.
size_t TokenOutputBytes(RowShape shape, const Decoder::Batch& batch);

}  // namespace mla
