// What a Decoder and its sequences share: the retries, the verdicts on losses, and the carriers.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "carrier.h"
#include "failures.h"
#include "forks.h"
#include "holdings.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/format.h"
#include "mla/decoder.h"
#include "releases.h"

namespace mla {

// Any thread may call.
class DecoderCore {
 public:
  using Clock = std::chrono::steady_clock;
  using Sequences = std::span<TrackedSequence* const>;
  using Attempt = std::function<absl::Status()>;
  using Record = TrackedSequence::Record;

  DecoderCore(const Client& client, const DecoderOptions& options, const v1::GetInfoResponse& info,
              RowShape shape)
      : client(client),
        options(options),
        layers(info.layers()),
        index_layers(info.index_layers().begin(), info.index_layers().end()),
        kv_format(info.kv_format()),
        shape(shape),
        holdings(client, info.instance_id()),
        releases(client),
        lender(MakeForThisProcess<Lender>(client, options.transport == Transport::kShared)),
        lanes_(options.connections) {}
  DecoderCore(const DecoderCore&) = delete;
  DecoderCore& operator=(const DecoderCore&) = delete;
  ~DecoderCore() { releases.SendDue(Clock::time_point::max()); }

  static Record& RecordOf(TrackedSequence& sequence) { return sequence.record_; }
  static uint64_t OwnerOf(const TrackedSequence& sequence) { return sequence.owner(); }
  static OwedReleases::Release ReleaseOf(const TrackedSequence& sequence) {
    return {sequence.id(), sequence.owner(), sequence.record_.revision};
  }
  // Makes a request, or an item of one, name `sequence`.
  static void Name(auto& message, const TrackedSequence& sequence) {
    message.set_sequence_id(sequence.id());
    message.set_owner(sequence.owner());
  }
  // The same for one that changes its rows.
  static void Stamp(auto& message, const TrackedSequence& sequence) {
    Name(message, sequence);
    message.set_revision(sequence.record_.revision);
    message.set_epoch(sequence.record_.epoch);
  }
  // Call when the server has confirmed a request that was stamped for them.
  static void Acknowledge(Sequences sequences) {
    for (TrackedSequence* sequence : sequences)
      sequence->record_.acknowledged = sequence->record_.revision;
  }
  // If this rises during an operation, what that has written so far must be written again.
  static uint64_t CountRewinds(Sequences sequences) {
    uint64_t rewinds = 0;
    for (const TrackedSequence* sequence : sequences) rewinds += sequence->record_.rewinds;
    return rewinds;
  }
  static Loss LossOf(const TrackedSequence& sequence);

  // The items' sequences, if all are open and ours, and `check` finds no mistake in any item.
  template <typename Item, typename Check>
  absl::StatusOr<std::vector<TrackedSequence*>> Gather(const std::vector<Item>& items,
                                                       const Check& check) const {
    MLA_RETURN_IF_ERROR(CheckNotForked());
    std::vector<TrackedSequence*> sequences;
    sequences.reserve(items.size());
    for (const Item& item : items) {
      absl::Status mistake = CheckIsOurs(item.sequence);
      if (mistake.ok()) mistake = check(item);
      if (!mistake.ok() && items.size() == 1) return mistake;
      if (!mistake.ok()) {
        return absl::InvalidArgumentError(
            absl::StrCat("items[", sequences.size(), "].", mistake.message()));
      }
      sequences.push_back(item.sequence);
    }
    return sequences;
  }
  absl::Status CheckAreOurs(Sequences sequences) const;  // Gather, with nothing more to check.
  static absl::Status CheckDistinct(Sequences sequences);
  static absl::Status CheckNoneIsLost(Sequences sequences);
  static absl::Status CheckNotReader(const TrackedSequence& sequence);
  // Refuses a layer that ends with a draft tree, since a later token would see every branch.
  static absl::Status CheckNoTree(const TrackedSequence& sequence, uint32_t layer);
  absl::Status CheckLayer(uint32_t layer) const;
  // How many of `chosen` have index keys.
  size_t CountIndexLayers(std::span<const uint32_t> chosen) const;
  // Whether `keys` are those of `rows` rows in each of `chosen` that has them.
  absl::Status CheckIndexKeys(absl::string_view field, const TensorRef& keys,
                              std::span<const uint32_t> chosen, size_t rows) const;
  // Whether a layer can take `rows` more.
  absl::Status CheckRoom(const TrackedSequence& sequence, uint32_t layer, size_t rows) const;
  // `chosen`, if each is a different layer. All layers if it is empty.
  absl::StatusOr<std::vector<uint32_t>> ChooseLayers(std::vector<uint32_t> chosen) const;

  // Makes attempts until one is answered or the time is up. If the answer suggests that the server
  // no longer holds all that `sequences` have recorded, it finds out which, and marks them lost.
  // Before an attempt it may resume and rewind them.
  absl::Status Run(Sequences sequences, const CallOptions& call, const Attempt& attempt);
  // Run for a create or a fork of `created`, which an earlier attempt may have done already.
  absl::Status RunCreation(std::span<TrackedSequence> created, Sequences parents,
                           const CallOptions& call, const Attempt& attempt);
  // Reads the server's features, unless that was done after each of `sequences` was made. So they
  // are those of the server that holds it: a restart loses it, or keeps its layout in a store.
  absl::Status KnowServer(Sequences sequences, const CallOptions& call) const;
  // Of the full pages among a prompt's first `most_tokens`, as many as a request may have. None
  // without FEATURE_PREFIX_CACHE.
  absl::StatusOr<std::string> KeysOf(const Prompt& prompt, size_t most_tokens) const;
  // Run for a WriteKv or a WriteKvBatch that lacks only its rows. After a rewind it succeeds
  // without sending it.
  absl::Status RunWrite(Sequences sequences, const auto& request, const IndexedRows& rows,
                        const CallOptions& call) {
    holdings.RenewIfDue(call.stop);
    const uint64_t rewinds = CountRewinds(sequences);
    return Run(sequences, call, [&] {
      if (CountRewinds(sequences) != rewinds) return absl::OkStatus();
      MLA_RETURN_IF_ERROR(
          WithCarrier([&](Carrier& carrier) { return carrier.Write(request, rows, call); }));
      Acknowledge(sequences);
      return absl::OkStatus();
    });
  }
  // RunWrite for one layer of one sequence, with a new revision.
  absl::Status WriteRows(TrackedSequence& sequence, uint32_t layer, uint32_t position,
                         const IndexedRows& rows, const CallOptions& call);
  // How many rows go in each call of a long write or read. Without index keys, `key_dtype` is
  // unset.
  size_t ChunkRows(v1::DType dtype, v1::DType key_dtype) const;

  // Tells `operation` how many items a request may have: 1 without FEATURE_BATCH_CALLS. Calls it a
  // second time if the server turns out to have been replaced by such a one.
  absl::Status WithBatchCalls(const CallOptions& call,
                              const std::function<absl::Status(size_t)>& operation);
  // WithBatchCalls for `count` items: gives `send` the first and the size of each request's.
  absl::Status InGroups(size_t count, const CallOptions& call,
                        const std::function<absl::Status(size_t, size_t)>& send);

  absl::Status SendReservation(const TrackedSequence& sequence, uint32_t tokens,
                               const CallOptions& call) const;
  // One attempt to cut the server's sequences, which are such a group, to what is recorded.
  absl::Status SendLengths(Sequences sequences, const CallOptions& call) const;
  // The same for any number, after a failure. It is brief, and its own failure only delays the
  // freeing of pages.
  void FreeUnrecordedRows(std::vector<TrackedSequence*> sequences);
  // After a failed write, keeps readers from taking the rows that it may have left for the next's.
  static void DisownRows(Sequences sequences) {
    for (TrackedSequence* sequence : sequences) ++sequence->record_.epoch;
  }

  // Lends a carrier that no other thread has. Each lane after the first has its own connection.
  absl::Status WithCarrier(const std::function<absl::Status(Carrier&)>& use, size_t lane = 0);

  const Client client;
  const DecoderOptions options;
  const uint32_t layers;
  const std::vector<uint32_t> index_layers;  // Rising.
  const v1::DType kv_format;
  const RowShape shape;
  Holdings holdings;
  OwedReleases releases;
  const std::shared_ptr<Lender> lender;

 private:
  struct Lane {
    std::optional<Client> client;
    std::vector<std::unique_ptr<Carrier>> idle_carriers;
  };

  absl::Status CheckIsOurs(const TrackedSequence* sequence) const;
  absl::Status Retry(const CallOptions& call, const Attempt& attempt);
  // Asks the server whether it still holds the sequence for us, with all its recorded rows.
  absl::Status Probe(TrackedSequence& sequence, const CallOptions& call);
  // Marks `sequences` lost, unless the server shows any sign of life.
  void GiveUpIfSilent(Sequences sequences, const CallOptions& call);

  absl::Status NoticeRestart(const CallOptions& call);

  // resumption.cc. Each makes one attempt.
  bool HasStore() const { return client.Supports(v1::FEATURE_STORE); }  // As last heard.
  // Resumes those that need it, and fails if any is lost or lacks recorded rows.
  absl::Status CatchUp(Sequences sequences, const CallOptions& call);
  absl::Status Resume(Sequences sequences, const CallOptions& call);
  // Truncates them to what is recorded, so that they are no longer behind.
  absl::Status Rewind(Sequences sequences, const CallOptions& call) const;
  void RenewReservations(Sequences sequences, const std::stop_token& stop) const;

  // An attempt has found the server unreachable since we last asked whether it had restarted.
  std::atomic<bool> may_have_restarted_ = false;
  Mutex mutex_;
  std::vector<Lane> lanes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mla
