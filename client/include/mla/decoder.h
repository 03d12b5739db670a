// What an orchestrator calls: a layer over Client that tracks positions and retries safely.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "mla/client.h"
#include "mla/failure.h"
#include "mla/tensor_ref.h"
#include "mla/tracked_sequence.h"

namespace mla {

struct DecoderOptions {
  Transport transport = Transport::kStream;
  // How long after its first failure a call is still tried again. 0: never. CallOptions::timeout
  // is the deadline of each attempt.
  std::chrono::milliseconds retry_time{30'000};
  // Of the rows in each call of a prefill: enough to hide the round trip.
  size_t chunk_bytes = 2 << 20;
  // What becomes of a call's sequences when the retries end, and the server is silent on a fresh
  // connection too. true: they are lost. false: the call is kUnreachable, and a later one goes on.
  bool give_up = false;
};

// Serves one server's sequences. Any number of threads may call at once, each with sequences of its
// own. Copies share everything. KindOf says what an error asks for.
class Decoder {
 public:
  struct Item {
    TrackedSequence* sequence = nullptr;
    uint32_t query_tokens = 1;
    uint32_t new_rows = 0;  // How many of the batch's are appended to it first.
    // At most one of these two, as in v1::DecodeItem. Without either, the tokens are causal.
    std::vector<uint32_t> visible_rows;
    uint32_t listed_rows = 0;
  };

  // One layer of a batch, as in v1::DecodeRequest.
  struct Batch {
    uint32_t layer = 0;
    uint32_t heads = 0;
    float softmax_scale = 0;
    std::vector<Item> items;
    TensorRef query;
    TensorRef new_rows;
    std::span<const int32_t> listed_rows;
    v1::Precision precision = v1::PRECISION_UNSPECIFIED;
    bool return_lse = false;
    bool return_times = false;
    v1::DType output_dtype = v1::DTYPE_UNSPECIFIED;  // F32 for results that will be merged.
  };

  // Fails at once if the server does not offer the transport.
  static absl::StatusOr<Decoder> Open(const Client& client, const DecoderOptions& options = {});

  // An empty sequence. Its id is `name`, a dash and 32 random digits, so no id is ever used twice.
  absl::StatusOr<TrackedSequence> Create(const std::string& name = "sequence",
                                         const CallOptions& options = {}) const;

  // Takes over a sequence that another caller made, with the rows that the server holds. From then
  // on the server refuses that caller, whose handle becomes taken_over(). kSequenceLost if there is
  // no such sequence. A failure releases nothing.
  absl::StatusOr<TrackedSequence> Attach(const std::string& id,
                                         const CallOptions& options = {}) const;

  // Starts the idle leases of all its sequences anew. If some are paused, call it at each
  // Client::renewal_interval().
  absl::Status RenewLeases(const CallOptions& options = {}) const;

  // The results are in the reply itself, whatever the transport. A failure advances no sequence, so
  // the same batch, or a part of it, can be sent again.
  absl::StatusOr<v1::DecodeResponse> Decode(const Batch& batch,
                                            const CallOptions& options = {}) const;

 private:
  explicit Decoder(std::shared_ptr<DecoderCore> core) : core_(std::move(core)) {}

  std::shared_ptr<DecoderCore> core_;
};

}  // namespace mla
