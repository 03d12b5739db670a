// Histories of calls that are nearly right, from validation through the engine to the kernels.
#include <algorithm>
#include <bit>

#include "kernels/rows/foreign_rows.h"
#include "server/base/errors.h"
#include "server/engine/engine.h"
#include "tests/fuzz/rig.h"

namespace mla::fuzz {
namespace {

// The cache starts full of NaN and callers write only zeros, so any other value in an answer came
// from a row that its sequence never wrote. With `shared`, tensors may be spans of a region, and
// what is checked is that only a successful call's outputs change there.
class CallHistory {
 public:
  CallHistory(std::string_view input, bool shared)
      : choices_(input),
        shared_(shared),
        rig_(Rig::For(
            std::array{KvFormat::kBf16, KvFormat::kFp8, KvFormat::kMxfp4}[choices_.Below(3)])),
        engine_(*rig_.backend, rig_.layout) {}

  void Run() {
    Poison();
    if (choices_.Below(4) > 0) Prefill();
    for (int call = 0; call < 16 && !choices_.empty(); ++call) MakeCall();
    for (const char* id : kIds) Require(Do(ReleaseOp{id}).ok(), "a release succeeds");
    Require(engine_.stats().free_pages == rig_.layout.pages, "every page comes back");
  }

 private:
  static constexpr std::array kIds = {"a", "b", "c"};

  absl::Status Do(Operation operation) {
    int answers = 0;
    absl::Status status;
    Request request = {.operation = std::move(operation), .on_done = [&](absl::Status answer) {
                         ++answers;
                         status = std::move(answer);
                       }};
    engine_.Submit(request, {});
    while (engine_.Poll({})) continue;
    request.cancelled = true;  // A reader's rows would never come.
    while (engine_.Poll({})) continue;
    Require(answers == 1, "a call is answered once");
    return status;
  }

  void Poison() {
    static const std::vector<uint8_t> nans(24 * DataBytes(DType::kBf16), 0xff);
    const NewRows rows = {0, 24, 0, {ToDType(rig_.layout.format), std::span(nans), nans.data(), 0}};
    Do(CreateOp{"a"}).IgnoreError();
    for (int layer = 0; layer < 2; ++layer) Require(Do(WriteOp{"a", layer, rows}).ok(), "it fits");
    Do(TruncateOp{"a", 0}).IgnoreError();
    std::ranges::fill(rig_.region, 0);
  }

  // Most calls on rows succeed only if there are some.
  void Prefill() {
    static const std::vector<uint8_t> zeros(9 * DataBytes(DType::kBf16));
    const NewRows rows = {0, 9, 0, {.data = std::span(zeros)}};
    for (int layer = 0; layer < 2; ++layer) Require(Do(WriteOp{"a", layer, rows}).ok(), "it fits");
    for (const char* id : {"b", "c"}) Require(Do(ForkOp{"a", id}).ok(), "it can be shared");
  }

  std::string Id() {
    return choices_.Rarely() ? std::string(choices_.Below(2) * 257, 'x') : kIds[choices_.Below(3)];
  }
  uint64_t PickOwner() { return choices_.Below(4) == 3 ? Count(3) : 0; }
  uint32_t Count(uint32_t bound) { return choices_.Near(choices_.Below(bound)); }

  v1::RegionSpan Span(uint64_t bytes) {
    v1::RegionSpan span;
    span.set_region_id(choices_.Near(rig_.region_id));
    const uint64_t last = Rig::kRegionBytes - bytes;
    span.set_offset(choices_.Near(choices_.Below(8) == 0 ? last : choices_.Below(256) * 156));
    span.set_bytes(choices_.Near(bytes));
    return span;
  }
  bool Share() { return shared_ && choices_.Below(2) == 0; }

  v1::Tensor MakeTensor(int dtype, std::string data, uint64_t scale_bytes) {
    v1::Tensor tensor;
    tensor.set_dtype(static_cast<v1::DType>(choices_.Near(dtype)));
    if (Share()) {
      const v1::RegionSpan& span = *tensor.mutable_shared_data() = Span(data.size());
      if (Fits(span) && span.bytes() >= data.size()) {
        std::ranges::copy(data, rig_.region.begin() + static_cast<int64_t>(span.offset()));
      }
      if (!choices_.Rarely()) data.clear();
    }
    data.resize(choices_.Near(data.size()) % 100'000);
    tensor.set_data(data);
    if (Share()) *tensor.mutable_shared_scales() = Span(std::exchange(scale_bytes, 0));
    tensor.set_scales(std::string(choices_.Near(scale_bytes) % 100'000, '\0'));
    return tensor;
  }

  v1::Tensor Zeros(uint64_t rows) {
    rows %= 40;
    const int dtype = 1 + static_cast<int>(choices_.Below(7));
    const auto make = [&](auto type) {
      const bool one_scale = ScaleBytes(type) == 4 && choices_.Below(2) == 0;
      return MakeTensor(dtype, std::string(rows * DataBytes(type), '\0'),
                        (one_scale ? 1 : rows) * ScaleBytes(type));
    };
    return dtype <= v1::DTYPE_MXFP4 ? make(static_cast<DType>(dtype))
                                    : make(static_cast<ForeignFormat>(dtype));
  }

  v1::DecodeRequest MakeDecode() {
    v1::DecodeRequest request;
    request.set_layer(Count(2));
    request.set_heads(1 + Count(2));
    request.set_softmax_scale(
        std::bit_cast<float>(static_cast<uint32_t>(choices_.Near(0x3d800000))));
    request.set_precision(static_cast<v1::Precision>(Count(4)));
    request.set_output_dtype(
        static_cast<v1::DType>(choices_.Near(choices_.Below(2) * v1::DTYPE_F32)));
    request.set_return_lse(choices_.Below(2) == 0);
    if (choices_.Rarely()) request.set_row_width(static_cast<uint32_t>(choices_.Near(512)));
    const uint32_t sinks = choices_.Below(3) == 2 ? request.heads() % 10 : 0;
    for (uint32_t head = 0; head < sinks || choices_.Rarely(); ++head) {
      request.add_sinks(std::bit_cast<float>(static_cast<uint32_t>(choices_.Near(0x3f800000))));
    }
    const bool readers = choices_.Below(4) == 3;
    request.set_max_wait_seconds(std::bit_cast<double>(choices_.Near(0)));
    uint64_t queries = 0;
    uint64_t rows = 0;
    std::vector<uint32_t> listed;
    for (uint32_t items = 1 + choices_.Below(3); items > 0; --items) {
      v1::DecodeItem& item = *request.add_items();
      item.set_sequence_id(Id());
      item.set_query_tokens(1 + Count(3));
      item.set_new_rows(Count(4));
      if (!choices_.Rarely()) item.set_position(Count(10));
      item.set_revision(Count(3));
      item.set_owner(PickOwner());
      item.set_epoch(Count(3));
      if (readers) {
        item.set_wait_for_length(Count(10));
        if (!choices_.Rarely()) item.set_new_rows(0);
      }
      const uint32_t kind = choices_.Below(5);
      if (kind % 2 == 1) item.set_listed_rows(Count(7));
      for (uint32_t token = 0; (kind == 4 && token < 3) || choices_.Rarely(); ++token) {
        item.add_parents(static_cast<int32_t>(Count(token + 1) - 1));
      }
      for (uint32_t token = 0; token < item.query_tokens() % 10; ++token) {
        if (kind == 2 || choices_.Rarely()) item.add_visible_rows(Count(10));
        for (uint32_t i = 0; i < item.listed_rows() % 10; ++i) listed.push_back(Count(10) - 1);
      }
      queries += uint64_t{item.query_tokens()} * request.heads();
      rows += item.new_rows();
    }
    *request.mutable_query() = Zeros(queries);
    *request.mutable_new_rows() = Zeros(rows);
    if (!listed.empty()) {
      *request.mutable_listed_rows() = MakeTensor(
          v1::DTYPE_I32, std::string(reinterpret_cast<char*>(listed.data()), listed.size() * 4), 0);
    }
    if (Share())
      *request.mutable_output_to() =
          Span(queries * (request.output_dtype() == v1::DTYPE_F32 ? 2048 : 1024));
    if (Share()) *request.mutable_lse_to() = Span(queries * 4);
    return request;
  }

  template <typename Message>
  Message About() {
    Message request;
    request.set_sequence_id(Id());
    request.set_owner(PickOwner());
    return request;
  }

  // A batch of what `make` gives.
  template <typename Message, typename Make>
  Message Several(Make make) {
    Message request;
    for (uint32_t items = (1 + Count(2)) % 5; items > 0; --items) *request.add_items() = make();
    if constexpr (requires { request.layers(); }) {
      const uint32_t first = Count(2);
      for (uint32_t i = (1 + Count(2)) % 5; i > 0; --i) request.add_layers(first ^ (i - 1));
    }
    return request;
  }

  // For a message that changes rows from some position on.
  template <typename Message>
  Message Changing() {
    auto request = About<Message>();
    request.set_position(Count(10));
    request.set_revision(Count(3));
    request.set_epoch(Count(3));
    return request;
  }

  v1::ForkSequenceRequest MakeFork() {
    auto request = About<v1::ForkSequenceRequest>();
    request.set_parent_id(Id());
    request.set_parent_owner(PickOwner());
    if (choices_.Below(2) == 0) request.set_length(Count(10));
    return request;
  }

  v1::TruncateSequenceRequest MakeTruncate() {
    auto request = About<v1::TruncateSequenceRequest>();
    request.set_length(Count(10));
    request.set_revision(Count(3));
    request.set_epoch(Count(3));
    for (uint32_t layers = choices_.Below(4); layers > 0; --layers) {
      request.add_layer_lengths(Count(10));
      if (!choices_.Rarely()) request.clear_length();
    }
    return request;
  }

  template <typename Response, typename Message>
  void Read(Message request, uint64_t rows) {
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
        return Call<v1::CreateSequencesResponse>(Several<v1::CreateSequencesRequest>(
            [&] { return About<v1::CreateSequenceRequest>(); }));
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

  void MakeCall() {
    switch (choices_.Below(19)) {
      case 0:
        return Call<v1::CreateSequenceResponse>(About<v1::CreateSequenceRequest>());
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
        *request.mutable_rows() = Zeros(choices_.Below(10));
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
        return Call<v1::DecodeResponse>(request, {request.output_to(), request.lse_to()});
      }
      default:
        return MakeBatchCall();
    }
  }

  static bool Fits(const v1::RegionSpan& span) {
    return span.offset() <= Rig::kRegionBytes && span.bytes() <= Rig::kRegionBytes - span.offset();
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
    return std::tuple(engine_.stats(), lengths, fences);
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
    const auto before = State();
    std::vector<uint8_t> region(rig_.region.begin(),
                                shared_ ? rig_.region.end() : rig_.region.begin());
    CallTensors tensors(rig_.buffers, &rig_.regions);
    const Conversion conversion = rig_.ConversionWith(tensors);
    Response response;
    absl::Status status = Validate(request, conversion).status();
    if (status.ok()) status = Do(ToOperation(request, conversion, response));
    Require(status.ok() || (State() == before && !absl::IsUnavailable(status)),
            "a refused call changes nothing");
    Require(status.ok() || ReasonOf(status) != Reason::kUnspecified, "an error has a reason");
    if (!shared_) {
      // Zero has either sign, and in MXFP4 any scale.
      const std::span<const uint8_t> data = tensors.reply_data().bytes;
      Require(
          !status.ok() || std::ranges::all_of(data, [](uint8_t byte) { return byte % 0x80 == 0; }),
          "an answer comes only from its sequence's rows");
      return;
    }
    for (const v1::RegionSpan& span : outputs) {
      if (!status.ok()) break;
      Require(Fits(span), "a span lies within its region");
      const auto offset = static_cast<int64_t>(span.offset());
      std::copy_n(rig_.region.begin() + offset, span.bytes(), region.begin() + offset);
    }
    Require(std::ranges::equal(region, rig_.region), "only a successful call's outputs change");
  }

  Choices choices_;
  const bool shared_;
  Rig& rig_;
  Engine engine_;
};

}  // namespace

void Requests(std::string_view input) { CallHistory(input, /*shared=*/false).Run(); }

void SharedMemory(std::string_view input) { CallHistory(input, /*shared=*/true).Run(); }

}  // namespace mla::fuzz
