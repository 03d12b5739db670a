// Histories of calls that are nearly right, from validation through the engine to the kernels.
#include <algorithm>

#include "server/base/errors.h"
#include "server/engine/engine.h"
#include "tests/fuzz/request_maker.h"
#include "tests/fuzz/stored_pages.h"

namespace mla::fuzz {
namespace {

// Zero has either sign, and in MXFP4 any scale. The scale of FlashMLA's zeros, 2^-126, passes too.
bool AreZeros(const auto& bytes) {
  return std::ranges::all_of(bytes, [](uint8_t byte) { return byte % 0x80 == 0; });
}

void CheckChoices(const std::string& bytes, size_t top_k) {
  std::vector<uint32_t> positions(bytes.size() / sizeof(uint32_t));
  std::ranges::copy(bytes, reinterpret_cast<char*>(positions.data()));
  for (size_t i = 0; i < positions.size(); ++i) {
    const bool rises = i % top_k == 0 || positions[i] > positions[i - 1];
    Require(positions[i] == UINT32_MAX || (rises && positions[i] < Rig::kRows),
            "a token's chosen rows rise, and padding follows them");
  }
}

// The cache starts full of NaN and callers write only zeros, so any other value in an answer came
// from a row that its sequence never wrote. With `shared`, tensors may be spans of a region, and
// what is checked is that only a successful call's outputs change there.
class CallHistory : RequestMaker {
 public:
  CallHistory(std::string_view input, bool shared)
      : RequestMaker(input, shared),
        has_store_(rig_.has_host_tier() && choices_.Below(2) == 0),
        prefix_cache_(choices_.Below(2) == 0),
        engine_(*rig_.backend, rig_.layout, {},
                {.park_after = rig_.has_host_tier() ? kPause : Clock::duration::zero(),
                 .prefix_cache = prefix_cache_,
                 .store = has_store_ ? &store_ : nullptr}) {}

  void Run() {
    if (has_store_) {
      const StoreContents contents =
          store_.Contents(choices_, std::span(kIds).subspan(1), rig_.layout.page_tokens);
      Require(engine_.Restore(contents).ok(), "what is stored fits");
    }
    Poison();
    if (!has_store_ && choices_.Below(4) > 0) Prefill();
    for (int call = 0; call < 16 && !choices_.empty(); ++call) MakeCall();
    for (const char* id : kIds) Require(Do(ReleaseOp{id}).ok(), "a release succeeds");
    const CacheStats left = engine_.stats();
    Require(left.free_pages == rig_.layout.pages && left.tiers.host_held_pages == 0,
            "every page comes back");
    Require(store_.holds() == 0 || prefix_cache_, "so does every shelf");
  }

 private:
  static constexpr Clock::duration kPause = std::chrono::seconds(1);

  absl::Status Do(Operation operation) {
    int answers = 0;
    absl::Status status;
    Request request = {.operation = std::move(operation), .on_done = [&](absl::Status answer) {
                         ++answers;
                         status = std::move(answer);
                       }};
    engine_.Submit(request, now_);
    while (engine_.Poll(now_) || store_.busy()) store_.Deliver(rig_, engine_, now_);
    request.cancelled = true;  // A reader's rows would never come.
    while (engine_.Poll(now_)) continue;
    Require(answers == 1, "a call is answered once");
    return status;
  }

  // The rows' bytes also serve as their index keys.
  void WriteLayers(const char* id, const NewRows& write) {
    for (int layer = 0; layer < 2; ++layer) {
      WriteOp op(id, layer, write);
      op.keys = {.data = write.rows.data};
      Require(Do(std::move(op)).ok(), "it fits");
    }
  }

  void WritePoison(const char* id, int64_t count) {
    static const std::vector<uint8_t> nans(Rig::kRows * DataBytes(DType::kBf16), 0xff);
    const NewRows rows = {0,
                          static_cast<int32_t>(count),
                          0,
                          {ToDType(rig_.layout.format), std::span(nans), nans.data(), 0}};
    WriteLayers(id, rows);
  }

  void Poison() {
    Do(CreateOp{"a"}).IgnoreError();
    WritePoison("a", Rig::kRows);
    Do(TruncateOp{"a", 0}).IgnoreError();
    std::ranges::fill(rig_.region, 0);
  }

  // Most calls on rows succeed only if there are some.
  void Prefill() {
    static const std::vector<uint8_t> zeros(9 * DataBytes(DType::kBf16));
    const NewRows rows = {0, 9, 0, {.data = std::span(zeros)}};
    WriteLayers("a", rows);
    for (const char* id : {"b", "c"}) Require(Do(ForkOp{"a", id}).ok(), "it can be shared");
  }

  template <typename Response, typename Message>
  void Read(Message request, uint64_t rows) {
    request.set_return_index_keys(choices_.Below(2) == 0);
    if (Share()) *request.mutable_data_to() = Span(rows * DataBytes(rig_.layout.format));
    if (Share()) *request.mutable_scales_to() = Span(rows * ScaleBytes(rig_.layout.format));
    if (rows * 1152 > 1 << 20 && rows < 1 << 20) return;  // Valid, but slow to allocate.
    Call<Response>(request, {request.data_to(), request.scales_to()});
  }

  void MakeBatchCall() {
    uint64_t rows = 0;
    const auto counted = [&](auto item) {
      item.set_count(Count(5));
      rows += item.count();
      return item;
    };
    switch (choices_.Below(7)) {
      case 0:
        return Call<v1::CreateSequencesResponse>(
            Several<v1::CreateSequencesRequest>([&] { return MakeCreate(); }));
      case 1:
        return Call<v1::ReleaseSequencesResponse>(Several<v1::ReleaseSequencesRequest>(
            [&] { return About<v1::ReleaseSequenceRequest>(); }));
      case 2:
        return Call<v1::ForkSequencesResponse>(
            Several<v1::ForkSequencesRequest>([&] { return MakeFork(); }));
      case 3:
        return Call<v1::TruncateSequencesResponse>(
            Several<v1::TruncateSequencesRequest>([&] { return MakeTruncate(); }));
      case 4: {
        auto request =
            Several<v1::WriteKvBatchRequest>([&] { return counted(Changing<v1::WriteKvItem>()); });
        *request.mutable_rows() = Zeros(rows * request.layers_size());
        if (std::ranges::any_of(request.layers(), [&](uint32_t at) { return UsesKeys(at); })) {
          *request.mutable_index_keys() = IndexVectors(rows, 0);
        }
        return Call<v1::WriteKvBatchResponse>(request);
      }
      case 5: {
        const auto request = Several<v1::ReadKvBatchRequest>([&] {
          auto item = About<v1::ReadKvItem>();
          item.set_position(Count(10));
          return counted(item);
        });
        return Read<v1::ReadKvBatchResponse>(request, rows * request.layers_size());
      }
      default:
        return Call<v1::KeepPathsResponse>(Several<v1::KeepPathsRequest>([&] {
          auto item = Changing<v1::KeepPathItem>();
          item.set_revision(1 + Count(4));
          for (uint32_t token = Count(3); token < 6; token += 1 + choices_.Below(6)) {
            item.add_path(choices_.Near(token));
          }
          return item;
        }));
    }
  }

  // Every sequence falls idle, and then a fourth takes the device's pages for a moment.
  void CrowdOut() {
    engine_.Poll(now_ += 2 * kPause);
    Require(Do(CreateOp{"crowd"}).ok(), "a sequence can be made");
    const int64_t tokens = int64_t{engine_.stats().free_pages} * rig_.layout.page_tokens;
    Require(Do(ReserveOp{"crowd", tokens}).ok(), "every free page can be taken");
    if (tokens > 0) WritePoison("crowd", tokens);
    Require(Do(ReleaseOp{"crowd"}).ok(), "a release succeeds");
  }

  void MakeKeyCall() {
    switch (choices_.Below(4)) {
      case 0: {
        v1::FindPagesRequest request;
        request.set_page_keys(PageKeys());
        return Call<v1::FindPagesResponse>(request);
      }
      case 1:
        return Call<v1::KeyPagesResponse>(About<v1::KeyPagesRequest>());
      default: {
        auto request = About<v1::PublishPagesRequest>();
        request.set_page_keys(PageKeys());
        request.set_revision(Count(4));
        return Call<v1::PublishPagesResponse>(request);
      }
    }
  }

  void MakeCall() {
    switch (choices_.Below(29)) {
      case 0:
        return Call<v1::CreateSequenceResponse>(MakeCreate());
      case 1:
        return Call<v1::ReleaseSequenceResponse>(About<v1::ReleaseSequenceRequest>());
      case 2:
        return Call<v1::ForkSequenceResponse>(MakeFork());
      case 3:
        return Call<v1::TruncateSequenceResponse>(MakeTruncate());
      case 4: {
        auto request = About<v1::ReservePagesRequest>();
        request.set_tokens(Count(26));
        return Call<v1::ReservePagesResponse>(request);
      }
      case 5: {
        v1::ListSequencesRequest request;
        request.set_page_size(Count(3));
        request.set_page_token(Id().substr(0, choices_.Below(2) * 300));
        request.set_prefix(Id().substr(0, choices_.Below(2) * 300));
        return Call<v1::ListSequencesResponse>(request);
      }
      case 6: {
        auto request = About<v1::ReadKvRequest>();
        request.set_layer(Count(2));
        request.set_position(Count(10));
        request.set_count(Count(10));
        return Read<v1::ReadKvResponse>(request, request.count());
      }
      case 7:
      case 8: {
        auto request = Changing<v1::WriteKvRequest>();
        request.set_layer(Count(2));
        const uint32_t rows = choices_.Below(10);
        *request.mutable_rows() = Zeros(rows);
        if (UsesKeys(request.layer())) *request.mutable_index_keys() = IndexVectors(rows, 0);
        return Call<v1::WriteKvResponse>(request);
      }
      case 9: {
        auto request = About<v1::AttachSequenceRequest>();
        request.set_owner(Count(3));
        request.set_previous_owner(Count(3));
        return Call<v1::AttachSequenceResponse>(request);
      }
      case 10:
        return RenewLeases();
      case 11:
      case 12:
      case 13: {
        const v1::DecodeRequest request = MakeDecode();
        return Call<v1::DecodeResponse>(
            request, {request.output_to(), request.lse_to(), request.index().rows_to()});
      }
      case 14:
      case 15:
      case 16:
      case 17:
        return MakeKeyCall();
      case 18:
        return Call<v1::FetchSequencesResponse>(
            Several<v1::FetchSequencesRequest>([&] { return About<v1::FetchItem>(); }));
      case 19:
      case 20:
        return CrowdOut();
      case 21:
      case 22:
      case 23:
        return Resume();
      default:
        return MakeBatchCall();
    }
  }

  auto State() {
    std::array<std::array<uint32_t, 2>, kIds.size()> lengths = {};
    std::array<std::tuple<uint64_t, Owner, uint32_t>, kIds.size()> fences = {};
    for (size_t i = 0; i < kIds.size(); ++i) {
      const auto keep = [&](const SequenceState& state) {
        std::ranges::copy(state.lengths, lengths[i].begin());
        fences[i] = {state.revision, state.owner, state.epoch};
      };
      Do(GetOp{kIds[i], keep}).IgnoreError();
    }
    CacheStats stats = engine_.stats();
    if (rig_.has_host_tier()) {  // Its sequences are brought back before a call is looked at.
      stats.free_pages = 0;
      stats.tiers = {};
      stats.totals = {};
    }
    return std::tuple(stats, lengths, fences);
  }

  void Resume() {
    const auto request = Several<v1::ResumeSequencesRequest>([&] {
      auto item = About<v1::ResumeItem>();
      item.set_revision(Count(4));
      item.set_epoch(Count(4));
      return item;
    });
    v1::ResumeSequencesResponse response;
    if (!Call(request, response, {})) return;
    Require(response.items_size() == request.items_size(), "each item has an answer");
    for (int i = 0; i < response.items_size(); ++i) {
      const v1::ResumedSequence& resumed = response.items(i);
      if (resumed.reason() != v1::ERROR_REASON_UNSPECIFIED) continue;
      const auto compare = [&](const SequenceState& state) {
        Require(std::ranges::equal(resumed.lengths(), state.lengths), "a resume tells the lengths");
        Require(state.revision >= request.items(i).revision() || resumed.behind(),
                "a whole sequence has seen its caller's revision");
      };
      Require(Do(GetOp{request.items(i).sequence_id(), compare}).ok(), "a resumed one is served");
    }
  }

  void RenewLeases() {
    v1::RenewLeasesRequest request;
    for (uint32_t ids = Count(4) % 2000; ids > 0; --ids) request.add_sequence_ids(Id());
    CallTensors tensors(rig_.buffers, &rig_.regions);
    const bool valid = Validate(request, rig_.ConversionWith(tensors)).ok();
    const std::vector<std::string> ids = NamedSequences(request);
    Require(!valid || std::ranges::equal(ids, request.sequence_ids()), "every lease is renewed");
    const auto before = State();
    engine_.Renew(ids);
    Require(State() == before, "a renewal changes nothing else");
  }

  template <typename Response, typename Message>
  void Call(const Message& request, const std::vector<v1::RegionSpan>& outputs = {}) {
    Response response;
    Call(request, response, outputs);
  }

  // Returns whether it succeeded.
  bool Call(const auto& request, auto& response, const std::vector<v1::RegionSpan>& outputs) {
    const auto before = State();
    const int damages = store_.damages();
    std::vector<uint8_t> region(rig_.region.begin(),
                                shared_ ? rig_.region.end() : rig_.region.begin());
    CallTensors tensors(rig_.buffers, &rig_.regions);
    const Conversion conversion = rig_.ConversionWith(tensors);
    absl::Status status = Validate(request, conversion).status();
    if (status.ok()) status = Do(ToOperation(request, conversion, response));
    if constexpr (requires { response.page_keys(); }) keys_heard_ = response.page_keys();
    Require(status.ok() ||
                ((State() == before || store_.damages() > damages) && !absl::IsUnavailable(status)),
            "a refused call changes nothing");
    Require(status.ok() || ReasonOf(status) != Reason::kUnspecified, "an error has a reason");
    if (!shared_) {
      if (!status.ok()) return false;
      Require(AreZeros(tensors.reply_data().bytes),
              "an answer comes only from its sequence's rows");
      if constexpr (requires { response.index_keys(); }) {
        Require(AreZeros(response.index_keys().data()), "so do index keys");
      } else if constexpr (requires { response.chosen_rows(); }) {
        CheckChoices(response.chosen_rows().data(), request.index().top_k());
      }
      return true;
    }
    for (const v1::RegionSpan& span : outputs) {
      if (!status.ok()) break;
      Require(Fits(span), "a span lies within its region");
      const auto offset = static_cast<int64_t>(span.offset());
      std::copy_n(rig_.region.begin() + offset, span.bytes(), region.begin() + offset);
    }
    Require(std::ranges::equal(region, rig_.region), "only a successful call's outputs change");
    return status.ok();
  }

  const bool has_store_;
  const bool prefix_cache_;
  StoredPages store_;
  Engine engine_;
  TimePoint now_;
};

}  // namespace

void Requests(std::string_view input) { CallHistory(input, /*shared=*/false).Run(); }

void SharedMemory(std::string_view input) { CallHistory(input, /*shared=*/true).Run(); }

}  // namespace mla::fuzz
