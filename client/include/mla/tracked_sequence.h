// A sequence on a server, with the caller's own record of what it holds.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "mla/options.h"
#include "mla/prompt.h"
#include "mla/tensor_ref.h"

namespace mla {

class DecoderCore;
struct SequenceClaim;

// From a Decoder, which it may outlive. One thread at a time, counting decodes that name it.
// Destroying it releases the sequence: at once if the server answers, or else after a later call
// of its Decoder, or at that one's end. One that another caller has taken over is never released.
//
// A row counts only once the call that wrote it has succeeded, and no answer ever uses another.
class TrackedSequence {
 public:
  TrackedSequence(TrackedSequence&& other) noexcept = default;
  TrackedSequence& operator=(TrackedSequence&& other) noexcept;
  ~TrackedSequence();

  const std::string& id() const { return record_.id; }
  const std::vector<uint32_t>& lengths() const { return record_.lengths; }  // By layer.
  // Once it is, every call but Release fails with FailureKind::kSequenceLost. But one that has
  // come back from a store without its last rows is well again once it is truncated to GoodLengths.
  bool lost() const;
  // Whether it is lost to another caller, who has attached to it or written to it.
  bool taken_over() const;
  // Whether it is from Decoder::Readers.
  bool is_reader() const { return record_.is_reader; }

  // A short text from which Decoder::Readers makes a read-only handle, in any process. Take it
  // just before the step that the reader is to join.
  absl::StatusOr<std::string> Share() const;

  // Appends `rows` [n, 576] to a layer, a chunk at a time. A failure leaves its length as it was.
  absl::Status Prefill(uint32_t layer, const TensorRef& rows, const CallOptions& options = {});
  // Given the same rows as the layer's failed Prefill, sends those that had not arrived.
  // FAILED_PRECONDITION if there was none, or a write to the layer or a Truncate has followed it.
  absl::Status ResumePrefill(uint32_t layer, const TensorRef& rows,
                             const CallOptions& options = {});
  // The same two with index keys.
  absl::Status Prefill(uint32_t layer, const IndexedRows& rows, const CallOptions& options = {});
  absl::Status ResumePrefill(uint32_t layer, const IndexedRows& rows,
                             const CallOptions& options = {});

  // Cuts every longer layer. The cut holds even if the call fails: only its pages are freed later.
  absl::Status Truncate(uint32_t length, const CallOptions& options = {});
  // Takes now the pages for `tokens` tokens in all. After a restart, its next call asks again.
  absl::Status Reserve(uint32_t tokens, const CallOptions& options = {});
  // A new sequence of the same name that shares the first `length` rows of every layer, or all.
  absl::StatusOr<TrackedSequence> Fork(std::optional<uint32_t> length = std::nullopt,
                                       const CallOptions& options = {});
  // Offers its full pages to Decoder::CreateFrom, as the rows of `prompt`, and returns how many of
  // those tokens can now be found. It stops where the tokens, the shortest layer or the rows before
  // a draft tree end. Without FEATURE_PREFIX_CACHE it gives 0.
  absl::StatusOr<uint32_t> Publish(const Prompt& prompt, const CallOptions& options = {});
  // Unlike the destructor it retries, and says how it went. The object is finished either way.
  absl::Status Release(const CallOptions& options = {});
  // Finishes the object but leaves the sequence on the server, for another caller to attach to.
  void Detach();

 private:
  friend class Decoder;
  friend class DecoderCore;

  struct Unfinished {  // A failed prefill.
    size_t rows = 0;
    size_t arrived = 0;  // The server holds these after the layer's length.
  };
  struct UnconfirmedKeep {  // A Decoder::Keep that has had no answer.
    uint64_t revision = 0;
    uint32_t position = 0;
    std::vector<uint32_t> tokens;
    std::vector<uint32_t> layers;
    std::vector<uint32_t> lengths;  // That it leaves.
  };
  struct Record {
    std::string name;
    std::string id;
    std::vector<uint32_t> lengths;
    std::vector<Unfinished> unfinished;  // By layer.
    // By layer: the parents of the draft tree that it ends with. Empty if there is no branch.
    std::vector<std::vector<int32_t>> trees;
    uint64_t revision = 0;      // Of the last change.
    uint64_t acknowledged = 0;  // The last revision that the server has confirmed.
    uint64_t rewinds = 0;  // Resumes that have dropped its unrecorded rows, and raised `revision`.
    // Set while the server lacks recorded rows: those that it has, by layer.
    std::optional<std::vector<uint32_t>> good_lengths;
    uint32_t reserved_tokens = 0;
    // Rises with every change that readers cannot follow, which is all but a Decode that succeeds.
    uint32_t epoch = 0;
    mutable bool may_have_readers = false;
    std::optional<UnconfirmedKeep> unconfirmed_keep;  // Void once `revision` has moved on.
    bool is_reader = false;
    bool needs_release = false;  // The server may hold it for us.
    bool knows_server = false;   // The server's features were read after it was made.

    // Shortens a layer to `length`, if it is longer.
    void Cut(uint32_t layer, uint32_t length);
    // Call before writing rows by any means but Decode.
    void EndReaders();
    bool HasUnconfirmedKeep() const {
      return unconfirmed_keep && unconfirmed_keep->revision == revision;
    }
  };

  // These two send nothing. An `owner` of 0 means a random one.
  TrackedSequence(std::shared_ptr<DecoderCore> core, const std::string& name, const std::string& id,
                  uint64_t owner = 0);
  static absl::StatusOr<TrackedSequence> ReaderOf(std::shared_ptr<DecoderCore> core,
                                                  const std::string& share);

  // `name`, a dash and 32 random digits.
  static std::string NewId(const std::string& name);

  uint64_t owner() const;
  bool is_ours_to_release() const { return record_.needs_release && !taken_over(); }
  // Makes the server's sequence ours, and records its lengths.
  absl::Status TakeOver(const CallOptions& options);
  absl::Status CheckOpen() const;
  // How many `rows` there are, if they are well formed and the layer can take them.
  absl::StatusOr<size_t> CountRows(uint32_t layer, const IndexedRows& rows) const;
  absl::Status SendChunks(uint32_t layer, const IndexedRows& rows, const CallOptions& options);

  std::shared_ptr<DecoderCore> core_;     // Null once it is released or moved from.
  std::shared_ptr<SequenceClaim> claim_;  // Null once it is moved from.
  Record record_;
};

}  // namespace mla
