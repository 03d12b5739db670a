// What an orchestrator calls: a layer over Client that tracks positions and retries safely.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "mla/client.h"
#include "mla/failure.h"
#include "mla/prompt.h"
#include "mla/tensor_ref.h"
#include "mla/tracked_sequence.h"

namespace mla {

struct DecoderOptions {
  Transport transport = Transport::kStream;
  // How long after its first failure a call is still tried again. 0: never. CallOptions::timeout
  // is the deadline of each attempt.
  std::chrono::milliseconds retry_time{30'000};
  // Of the rows in each call of a prefill, a Write or a Read: enough to hide the round trip.
  size_t chunk_bytes = 2 << 20;
  // What becomes of a call's sequences when the retries end, and the server is silent on a fresh
  // connection too. true: they are lost. false: the call is kUnreachable, and a later one goes on.
  // A server with FEATURE_STORE is never given up.
  bool give_up = false;
  // An inline decode of 4 MiB or more goes in pieces over up to this many connections at once, each
  // with a thread. They are opened when first needed. From 1, which turns that off, to 16.
  int connections = 4;
};

// Serves one server's sequences. Any number of threads may call at once, each with sequences of its
// own. Copies share everything. KindOf says what an error asks for. Rows and queries have the
// row_width that the server had at Open: read that for 576 here.
//
// The calls that take many sequences send as few requests as they can, and work on a server without
// FEATURE_BATCH_CALLS too. Given none, they do nothing. A mistake in any item changes no sequence.
class Decoder {
 public:
  struct Item {
    TrackedSequence* sequence = nullptr;
    // Any number. An item with none has no results, and can have no new rows.
    uint32_t query_tokens = 1;
    // How many of the batch's are appended to it first. For a reader, how many its writer appends.
    uint32_t new_rows = 0;
    // At most one of these three, as in v1::DecodeItem. Without any, the tokens are causal.
    std::vector<uint32_t> visible_rows;
    uint32_t listed_rows = 0;
    // A tree that is not a chain needs FEATURE_DRAFT_TREES, and new rows. Until Keep or Truncate
    // has dropped its other branches, the layer refuses causal tokens and plain writes.
    std::vector<int32_t> parents = {};
  };

  // Makes each query token attend over only the best `top_k` of the rows that it sees, as in
  // v1::Index.
  struct Index {
    uint32_t heads = 0;
    uint32_t top_k = 0;
    TensorRef query;                 // [tokens, heads, 128]
    std::span<const float> weights;  // [tokens, heads]
    bool return_rows = false;        // In the reply's chosen_rows, which ToPositions reads.
  };

  // One layer of a batch, as in v1::DecodeRequest.
  struct Batch {
    uint32_t layer = 0;
    uint32_t heads = 0;
    float softmax_scale = 0;
    std::vector<Item> items;
    TensorRef query;
    TensorRef new_rows;  // Not read in a batch of readers.
    std::span<const int32_t> listed_rows;
    v1::Precision precision = v1::PRECISION_UNSPECIFIED;
    bool return_lse = false;
    bool return_times = false;
    v1::DType output_dtype = v1::DTYPE_UNSPECIFIED;  // F32 for results that will be merged.
    // Empty, or where to put the output in place of the reply, which saves an allocation. It has
    // exactly the output's size and overlaps no input. A failed call may have written to it.
    std::span<std::byte> output_to = {};
    // Empty, or a logit for each head. Of results that will be merged, give them to exactly one.
    // They need FEATURE_SINKS.
    std::span<const float> sinks = {};
    // One for each of new_rows, if the layer is one of the server's index_layers.
    TensorRef new_index_keys = {};
    std::optional<Index> index = {};  // For such a layer only. No item may then have listed_rows.
  };

  // Memory that a Decoder has lent. It is the caller's until its last copy goes, even if the
  // Decoder goes first, and is then used again.
  class Buffer {
   public:
    Buffer() = default;

    std::span<std::byte> bytes() const { return bytes_; }
    template <typename Value>
    std::span<Value> as() const {
      return {reinterpret_cast<Value*>(bytes_.data()), bytes_.size() / sizeof(Value)};
    }

   private:
    friend class Decoder;

    Buffer(std::shared_ptr<const void> loan, std::span<std::byte> bytes)
        : loan_(std::move(loan)), bytes_(bytes) {}

    std::shared_ptr<const void> loan_;
    std::span<std::byte> bytes_;
  };

  // As in v1::DecodeResponse. What the batch did not ask for is empty.
  struct Results {
    Buffer output;       // Of the batch's output_dtype.
    Buffer lse;          // float
    Buffer chosen_rows;  // int32_t
    v1::CallTimes times;
  };

  struct Prefix {
    TrackedSequence* sequence = nullptr;
    std::optional<uint32_t> length = {};  // Of every layer. Unset: all that each holds.
  };
  struct Append {
    TrackedSequence* sequence = nullptr;
    uint32_t count = 0;  // Of its rows in each layer.
  };
  struct Range {
    TrackedSequence* sequence = nullptr;
    uint32_t position = 0;
    uint32_t count = 0;
  };
  struct Cut {
    TrackedSequence* sequence = nullptr;
    std::vector<uint32_t> lengths = {};  // One for all layers, or one for each.
  };
  struct Path {
    TrackedSequence* sequence = nullptr;
    uint32_t position = 0;              // Of the tree's first token.
    std::vector<uint32_t> tokens = {};  // The accepted ones' numbers in the tree, from the root.
  };

  // Fails at once if the server does not offer the transport.
  static absl::StatusOr<Decoder> Open(const Client& client, const DecoderOptions& options = {});

  // An empty sequence. Its id is `name`, a dash and 32 random digits, so no id is ever used twice.
  absl::StatusOr<TrackedSequence> Create(const std::string& name = "sequence",
                                         const CallOptions& options = {}) const;
  // `count` of them. All or nothing.
  absl::StatusOr<std::vector<TrackedSequence>> Create(size_t count,
                                                      const std::string& name = "sequence",
                                                      const CallOptions& options = {}) const;
  // For each prompt, a sequence that holds the longest prefix of it that has been published, as its
  // lengths() tell. That is whole pages: at most max_page_keys, and none without
  // FEATURE_PREFIX_CACHE. Leave out a last token whose output you need. All or nothing.
  absl::StatusOr<std::vector<TrackedSequence>> CreateFrom(const std::vector<Prompt>& prompts,
                                                          const std::string& name = "sequence",
                                                          const CallOptions& options = {}) const;
  // A fork for each item, as by TrackedSequence::Fork. A parent may be repeated. All or nothing.
  absl::StatusOr<std::vector<TrackedSequence>> Fork(const std::vector<Prefix>& parents,
                                                    const CallOptions& options = {}) const;
  // As TrackedSequence::Release. Not all or nothing: every object is finished, and what the server
  // has not freed is released later.
  absl::Status Release(const std::vector<TrackedSequence*>& sequences,
                       const CallOptions& options = {}) const;

  // Takes over a sequence that another caller made, with the rows that the server holds. From then
  // on the server refuses that caller, whose handle becomes taken_over(). kSequenceLost if there is
  // no such sequence. A failure releases nothing.
  absl::StatusOr<TrackedSequence> Attach(const std::string& id,
                                         const CallOptions& options = {}) const;

  // Read-only handles on other callers' sequences, from their TrackedSequence::Share(). It sends
  // nothing, and needs FEATURE_READERS. They release nothing.
  //
  // Give a reader each Decode that its writer makes. It stores nothing, and waits for the writer's
  // rows: ERROR_REASON_ROWS_NOT_WRITTEN if they miss the timeout. After any other change to the
  // sequence, or a failure, open a new one. The old one gets ERROR_REASON_ROWS_REPLACED.
  absl::StatusOr<std::vector<TrackedSequence>> Readers(
      const std::vector<std::string>& shares) const;

  // Starts the idle leases of all its sequences anew. If some are paused, call it at each
  // Client::renewal_interval().
  absl::Status RenewLeases(const CallOptions& options = {}) const;

  // Returns once the sequences are back from the server's host tier, if they were there. Any call
  // that needs their rows would wait for that too. kCacheFull if running sequences leave no room.
  absl::Status Fetch(const std::vector<TrackedSequence*>& sequences,
                     const CallOptions& options = {}) const;

  // Appends `rows` [layers, sum of count, 576] to `layers`, or to all if there are none. All or
  // nothing: a failure leaves every length as it was.
  absl::Status Write(const std::vector<Append>& items, const TensorRef& rows,
                     const std::vector<uint32_t>& layers = {},
                     const CallOptions& options = {}) const;
  // The same with index keys: [those of the layers that have them, sum of count, 128].
  absl::Status Write(const std::vector<Append>& items, const IndexedRows& rows,
                     const std::vector<uint32_t>& layers = {},
                     const CallOptions& options = {}) const;
  // The rows exactly as stored, in the order that Write takes. All or nothing.
  absl::StatusOr<v1::Tensor> Read(const std::vector<Range>& items,
                                  const std::vector<uint32_t>& layers = {},
                                  const CallOptions& options = {}) const;
  // The same with their index keys, likewise.
  absl::StatusOr<v1::ReadKvBatchResponse> ReadIndexed(const std::vector<Range>& items,
                                                      const std::vector<uint32_t>& layers = {},
                                                      const CallOptions& options = {}) const;

  // Cuts every longer layer. All the cuts hold even if the call fails: only pages are freed later.
  absl::Status Truncate(const std::vector<Cut>& cuts, const CallOptions& options = {}) const;
  // Moves each path's rows to the start of its tree and drops the rest, in `layers` or in all. A
  // layer that holds only part of the tree, or none, keeps as much of the path as it holds. Rows
  // that must move need FEATURE_KEEP_PATHS.
  //
  // All or nothing. If no answer comes, the layers end where the trees begin, until the same call
  // succeeds. If no row must move, it is a Truncate.
  absl::Status Keep(const std::vector<Path>& paths, const std::vector<uint32_t>& layers = {},
                    const CallOptions& options = {}) const;
  // Returns what `work` does. If that fails or throws, each layer that has grown goes back to its
  // own length from before, so a layer that is behind or unused harms no other. Readers are
  // finished instead. The objects must stay where they are until then.
  absl::Status Step(const std::vector<TrackedSequence*>& sequences,
                    const std::function<absl::Status()>& work) const;

  // The results are in the reply itself, whatever the transport. A failure advances no sequence, so
  // the same batch, or a part of it, can be sent again.
  //
  // What exceeds a message, a limit of the server or 32 MiB inline goes in several calls, whose
  // times are summed. Unless the server is batch-invariant, that can change the results' rounding.
  absl::StatusOr<v1::DecodeResponse> Decode(const Batch& batch,
                                            const CallOptions& options = {}) const;
  // The same, for a batch without output_to. With Transport::kShared the server writes the results
  // straight into these buffers, and no attempt that was given up can reach them.
  absl::StatusOr<Results> DecodeInPlace(const Batch& batch, const CallOptions& options = {}) const;
  // Uninitialised memory for queries, an index's tensors and listed rows. With Transport::kShared
  // the server reads them where they lie in it, as it does those in Results. New rows are copied
  // wherever they lie, since an attempt that was given up could store them later.
  //
  // Take a new one for each call or token, which costs almost nothing once one has come back. Two
  // kinds of buffer are copied like any other memory: those from before a restart of the server,
  // and those beyond 32 held at once or half of the server's max_shared_bytes.
  absl::StatusOr<Buffer> Allocate(size_t bytes, const CallOptions& options = {}) const;

 private:
  friend class TrackedSequence;

  explicit Decoder(std::shared_ptr<DecoderCore> core) : core_(std::move(core)) {}

  std::shared_ptr<DecoderCore> core_;
};

}  // namespace mla
