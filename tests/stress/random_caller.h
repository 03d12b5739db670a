// A client that makes random calls on sequences of its own, and checks every answer with a model.
//
// A call that it abandons (by cancelling it, a tiny deadline or a cut connection) may take effect
// at any later time. So it either retries the call, or fences it out with a higher revision and
// then reads the sequences, which must be as if each abandoned call had run whole or not at all.
// The same goes for the calls that a restart leaves unanswered.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <string>

#include "tests/stress/cache_model.h"
#include "tests/stress/index_pool.h"
#include "tests/stress/link.h"

namespace mla::stress {

// Counts of "METHOD sent", of "METHOD STATUS" for answers heard, and of other things that happened.
using Tally = std::map<std::string, int64_t>;

struct CacheShape {
  // For a server whose cache `callers` fill from time to time.
  std::vector<std::string> Flags(int callers, const std::string& store_dir = "") const;
  bool HasIndex(uint32_t layer) const { return (index_layer_bits >> layer & 1) != 0; }
  bool HasStore() const { return store_share > 0; }
  bool HasHostTier() const { return park_after_ms > 0; }

  KvFormat format;
  uint32_t page_tokens;
  uint32_t max_length;  // That callers let a sequence reach, give or take a decode.
  bool prefix_cache = false;
  uint32_t index_layer_bits = 0;
  int park_after_ms = 0;    // Above 0 for a host tier.
  double store_share = 0;   // The store's pages, for each of the pool's and the host tier's.
  double host_share = 1.5;  // The host tier's pages, for each of the pool's.
};

inline bool HoldSameBytes(const v1::Tensor& a, const v1::Tensor& b) {
  return a.data() == b.data() && a.scales() == b.scales();
}

inline std::span<const uint8_t> ResultOf(const std::optional<SharedBuffer>& shared,
                                         const std::string& in_reply) {
  return shared ? shared->bytes() : BytesOf(in_reply);
}

// One thread at a time. Ends the program at the first wrong answer.
class RandomCaller {
 public:
  static constexpr size_t kMaxSequences = 4;

  RandomCaller(const Server& server, CacheShape shape, uint64_t seed);
  ~RandomCaller();

  // Makes a call, or a burst of them on a stream, and whatever it takes to learn their outcome.
  // Like Save, it throws Interrupted, and one of the last three here must then follow.
  void Step(bool may_abandon);
  // Compares the listing and every row with the model. Returns the pages that are listed.
  int64_t CheckAll();
  void ReleaseAll();
  // Releases its sequences and opens its prefixes, to see that the free pages change as the server
  // said they would. No other call may be on its way.
  void CheckFreePagesAlone();

  // Waits for it, and notes what it promises.
  void Save();
  // After a restart. It learns nothing, so Recover must follow after another.
  void ResumeAndNoMore();
  // After a restart: checks what has come back, and goes on from that.
  void Recover(bool all_were_saved);
  // Releases every sequence, whatever has become of it.
  void GiveUpAll();

  const Tally& tally() const { return tally_; }

 private:
  enum class Mishap { kNone, kCancel, kDeadline, kCut };

  struct Operation {
    std::string method;
    std::shared_ptr<Message> request;
    std::shared_ptr<Message> response;
    Effect effect;
    std::function<void()> check_response = [] {};  // Once the model has the effect.
    bool shared = false;
    bool direct = false;  // A decode for a direct stream.
    std::vector<SharedBuffer> outputs;
  };

  struct KeyedRows {
    std::string keys;
    std::array<Rows, ModelSequence::kLayers> layers;  // That they stand for.
    bool is_prefix = false;                           // Or else it is a *snapshot*, from KeyPages.
  };

  // What a DecodeRequest's tensors hold, wherever they are.
  struct DecodeInputs {
    Rows queries;
    std::vector<int32_t> listed;
    Rows index_queries;
    std::vector<float> index_weights;
  };
  struct DecodeResults {
    std::span<const uint8_t> output;
    std::span<const uint8_t> lse;
    std::span<const uint8_t> chosen_rows;
  };

  // random_caller.cc: sending calls, and judging their outcomes.
  Mishap PickMishap();
  void Dawdle();
  void Suffer(Mishap mishap, grpc::ClientContext& context);
  absl::Status Send(const std::string& method, const Message& request, Message* response,
                    Mishap mishap = Mishap::kNone);
  absl::Status SendDirectly(const Operation& operation, Mishap mishap);
  void Run(const Operation& operation, Mishap mishap);
  void RunOnStream(const std::vector<Operation>& operations, Mishap mishap);
  void CloseStream();
  void CancelStream();
  void Reconnect();
  // Throws Interrupted if that explains the status.
  void NoticeInterruption(const absl::Status& status) const;
  void Judge(const Operation& operation, const absl::Status& status);
  // Whether it is a refusal that the host tier may give a call that needs these sequences' rows.
  bool FoundNoRoom(const Effect& effect, const absl::Status& status);
  // From row 0 on, with any index keys. Waits for room to bring the sequence back from the host.
  v1::ReadKvResponse ReadLayer(const std::string& id, uint32_t layer, uint32_t count);
  void Resolve();  // Learns the outcome of the unheard calls.
  bool ServerHolds(const std::string& id, const ModelSequence& sequence);

  // random_sequences.cc: the lives of sequences.
  void Create(bool fork);
  // Fills in the rest of `request` and `child`, and returns what the fork alone would give.
  Code PickParent(v1::ForkSequenceRequest& request, ModelSequence& child);
  void ReleaseSeveral();
  void Forget(const std::string& id);
  void Release(const std::string& id, Mishap mishap);
  void Attach();
  void ReleaseAsStranger();
  void RenewLeases();
  void Reserve();
  bool MayReserve(const std::string& id) const;
  int64_t List();

  // random_batches.cc: calls on the rows of several sequences and layers.
  Operation MakeTruncates();
  Operation MakeWrites();
  Operation MakeReads();
  Operation MakeKeep();
  Operation MakeFetch();
  std::set<std::string> PickIds();
  std::vector<uint32_t> PickLayers();
  uint32_t ShortestOf(const std::string& id, std::span<const uint32_t> layers) const;

  // random_pages.cc: page keys. These four are for a sequence that may be unknown, or another's.
  void Publish();
  void TakeSnapshot();
  std::optional<uint32_t> PublishKeys(const std::string& id, uint64_t owner, uint64_t revision,
                                      const std::string& keys);
  std::optional<KeyedRows> KeyPages(const std::string& id, uint64_t owner);
  // These three need room for the sequences that they make.
  void CreateFromPrefixes();
  void Move();
  std::vector<std::string> CreateFrom(const std::vector<KeyedRows>& wanted);
  void AdoptFound(const std::string& id, const KeyedRows& wanted,
                  const v1::CreateSequenceResponse& found);
  uint32_t Find(const std::string& keys);
  void Remember(const KeyedRows& keyed);
  std::map<std::string, std::string> KeyAllPages();
  void CheckOwnPages();

  // random_restarts.cc
  void Rejoin();
  void ReleaseDoubtful();
  v1::ResumedSequence Resume(const std::string& id, uint64_t owner);
  void RecoverSequence(const std::string& id, std::vector<ModelSequence> possible, bool was_saved);

  // random_readers.cc
  void ReadAlongside();

  // random_decodes.cc
  Operation MakeDecode(const CacheModel& model);
  void AddItem(const CacheModel& model, const std::string& id, v1::DecodeRequest& request,
               Effect& effect, std::vector<int32_t>& listed);
  void FillIndex(v1::Index& index, size_t tokens, DecodeInputs& inputs, Operation& operation);
  void CheckDecode(const v1::DecodeRequest& request, const DecodeInputs& inputs,
                   const DecodeResults& results);

  // random_operations.cc: other calls on rows.
  Operation MakeGet();
  Operation MakeTruncate(const std::string& id, uint32_t length, uint64_t owner);
  Operation MakeWrite();
  Operation MakeWrite(const Access& write);
  Operation MakeRead();
  template <typename Request, typename Response>
  void ExpectRows(Operation& operation, Request& request, const Response& response,
                  const std::vector<uint32_t>& layers, size_t count,
                  const std::function<Rows(uint32_t)>& expected);
  Access PickWrite(const CacheModel& model, const std::string& id, uint32_t layer, uint32_t count);
  // Of `rows` or their index keys, by the pool.
  v1::Tensor PickEncoding(const auto& pool, const Rows& rows, Operation& operation) {
    v1::Tensor tensor = Percent(50) ? pool.Stored(rows) : pool.Bf16(rows);
    MaybeShareInput(tensor, operation);
    return tensor;
  }
  std::optional<SharedBuffer> MaybeShare(size_t bytes, Operation& operation);
  void MaybeShareInput(v1::Tensor& tensor, Operation& operation);
  std::optional<SharedBuffer> MaybeShareOutput(size_t bytes, Operation& operation);

  uint32_t UpTo(uint32_t most) { return random_() % (uint64_t{most} + 1); }
  bool Percent(uint32_t chance) { return UpTo(99) < chance; }
  Rows PickRows(size_t count);
  // Now and then, one that names no sequence.
  std::string PickId();
  // Mostly the sequence's own; now and then none, or a wrong one.
  uint64_t PickOwner(const CacheModel& model, const std::string& id);
  static uint64_t OwnerOf(const CacheModel& model, const std::string& id);
  static uint32_t LengthOf(const CacheModel& model, const std::string& id, uint32_t layer);

  template <typename... Parts>
  void Check(bool holds, const Parts&... parts) const {
    Require(holds, "caller ", prefix_, " at step ", steps_, ": ", parts...);
  }

  const Server& server_;
  const CacheShape shape_;
  const std::string prefix_;
  const RowPool pool_;
  const IndexPool index_pool_;
  std::mt19937_64 random_;
  Tally tally_;
  int64_t steps_ = 0;
  bool may_abandon_ = false;

  CacheModel model_;
  uint64_t revision_ = 0;
  uint32_t epoch_ = 0;    // Raised with each change, since any may be a rollback.
  int64_t ids_made_ = 0;  // No id is used twice.
  std::string unknown_id_;
  // Those whose Create or Fork was abandoned. It has no fence, so it may arrive after the Release.
  std::set<std::string> may_return_;
  std::vector<Effect> unheard_;     // Calls that the model does not account for yet.
  std::set<std::string> doubtful_;  // Sequences that are being made or released.
  std::deque<Operation> recent_;    // For late duplicates.
  std::deque<KeyedRows> prefixes_;  // These two hold the latest few.
  std::deque<KeyedRows> snapshots_;
  const bool has_two_tenants_;  // It may offer one page under two keys.
  const bool reserves_beside_host_;

  std::optional<Link> link_;
  std::optional<RawStream> stream_;
  std::optional<DirectLink> direct_;
  uint64_t tag_ = 0;
  Client client_;  // Registers regions.
  std::optional<SharedRegion> region_;
  std::optional<SharedBuffer> region_bytes_;
  size_t region_used_ = 0;
};

// Gives a read of `count` rows in all its outputs, and the check that they hold the `expected` ones
// of each layer.
template <typename Request, typename Response>
void RandomCaller::ExpectRows(Operation& operation, Request& request, const Response& response,
                              const std::vector<uint32_t>& layers, size_t count,
                              const std::function<Rows(uint32_t)>& expected) {
  request.set_return_index_keys(Percent(50));
  const auto data = MaybeShareOutput(count * DataBytes(shape_.format), operation);
  const auto scales = MaybeShareOutput(count * ScaleBytes(shape_.format), operation);
  if (data) *request.mutable_data_to() = data->span();
  if (scales) *request.mutable_scales_to() = scales->span();
  operation.check_response = [=, this, &request, &response] {
    Rows rows;
    Rows indexed;
    for (const uint32_t layer : layers) {
      const Rows more = expected(layer);
      rows.insert(rows.end(), more.begin(), more.end());
      if (!request.return_index_keys() || !shape_.HasIndex(layer)) continue;
      indexed.insert(indexed.end(), more.begin(), more.end());
    }
    Check(HoldSameBytes(response.index_keys(), index_pool_.Stored(indexed)),
          "a read gave the wrong index keys for ", request.ShortDebugString());
    if (!indexed.empty()) ++tally_["read of index keys"];
    const v1::Tensor stored = pool_.Stored(rows);
    const v1::Tensor& read = response.rows();
    Check(std::ranges::equal(ResultOf(data, read.data()), BytesOf(stored.data())) &&
              std::ranges::equal(ResultOf(scales, read.scales()), BytesOf(stored.scales())),
          "a read gave the wrong rows for ", request.ShortDebugString());
  };
}

}  // namespace mla::stress
