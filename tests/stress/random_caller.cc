#include "tests/stress/random_caller.h"

#include <sys/socket.h>

#include <algorithm>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "client/lib/vectors.h"
#include "kernels/rows/names.h"

namespace mla::stress {
namespace {

constexpr size_t kRecentOperations = 16;
constexpr uint32_t kLongestSequence = 1 << 20;

}  // namespace

std::vector<std::string> CacheShape::Flags(int callers, const std::string& store_dir) const {
  const int64_t longest = (max_length + page_tokens - 1) / page_tokens;
  // Beside a host tier half of the callers reserve a sequence, and another must still fit.
  const int64_t pages =
      HasHostTier() ? ((callers + 1) / 2 + 2) * longest : callers * longest * 3 / 2;
  std::vector<uint32_t> index_layers;
  int64_t token_bytes = int64_t{ModelSequence::kLayers} * RowBytes(format);
  for (uint32_t layer = 0; layer < ModelSequence::kLayers; ++layer) {
    if (!HasIndex(layer)) continue;
    index_layers.push_back(layer);
    token_bytes += PackedLayout(KvFormat::kFp8, kIndexVectorShape).row_bytes();
  }
  std::vector<std::string> flags = {
      absl::StrCat("--kv-format=", NameOf(format)), absl::StrCat("--page-tokens=", page_tokens),
      absl::StrCat("--layers=", ModelSequence::kLayers),
      absl::StrCat("--cache-bytes=", pages * page_tokens * token_bytes), "--allow-shared-memory"};
  if (prefix_cache) flags.emplace_back("--prefix-cache");
  const auto host_pages = static_cast<int64_t>(host_share * static_cast<double>(pages));
  if (HasHostTier()) {
    flags.push_back(absl::StrCat("--host-cache-bytes=", host_pages * page_tokens * token_bytes));
    flags.push_back(absl::StrCat("--park-after=", park_after_ms, "ms"));
  }
  if (HasStore()) {
    const int64_t shelf_bytes = (page_tokens * token_bytes + 4095) / 4096 * 4096;
    const int64_t shelves = std::llround(store_share * static_cast<double>(pages + host_pages));
    flags.push_back("--store-dir=" + store_dir);
    flags.push_back(absl::StrCat("--store-bytes=", shelves * shelf_bytes));
  }
  if (!index_layers.empty()) flags.push_back("--index-keys=" + absl::StrJoin(index_layers, ","));
  return flags;
}

RandomCaller::RandomCaller(const Server& server, CacheShape shape, uint64_t seed)
    : server_(server),
      shape_(shape),
      prefix_(absl::StrCat(seed, "/")),
      pool_(shape.format, seed),
      index_pool_(seed),
      random_(seed),
      unknown_id_(prefix_ + "never"),
      has_two_tenants_(seed % 2 == 1),
      reserves_beside_host_(seed % 2 == 0),
      link_(server.address()),
      client_(server.Connect()) {}

// NOLINTNEXTLINE(bugprone-exception-escape): callers end only while their server runs.
RandomCaller::~RandomCaller() { CloseStream(); }

void RandomCaller::Step(bool may_abandon) {
  ++steps_;
  may_abandon_ = may_abandon;
  region_used_ = 0;
  if (model_.sequences.empty()) return Create(/*fork=*/false);
  const bool room = model_.sequences.size() < kMaxSequences;
  if (shape_.HasStore() && UpTo(299) == 0) return Save();
  int dice = static_cast<int>(UpTo(111));
  const auto rolled = [&](int weight) { return (dice -= weight) < 0; };
  if (rolled(4)) return Publish();
  if (rolled(2)) return Percent(70) ? TakeSnapshot() : CheckOwnPages();
  if (rolled(4) && room) return Percent(60) ? CreateFromPrefixes() : Move();
  if (dice < 0) return Release(PickId(), PickMishap());
  if (rolled(6) && room) return Create(/*fork=*/Percent(60));
  if (dice < 0 || rolled(1))
    return Percent(25) ? ReleaseSeveral() : Release(PickId(), PickMishap());
  if (rolled(3)) return Reserve();
  if (rolled(2)) return Run(MakeFetch(), PickMishap());
  if (rolled(2)) return static_cast<void>(List());
  if (rolled(3)) return Run(MakeGet(), PickMishap());
  if (rolled(3)) return Attach();
  if (rolled(1)) return Percent(50) ? ReleaseAsStranger() : RenewLeases();
  if (rolled(2)) {
    const std::string id = PickId();
    return Run(MakeTruncate(id, UpTo(shape_.max_length), PickOwner(model_, id)), PickMishap());
  }
  if (rolled(2)) return Run(MakeTruncates(), PickMishap());
  if (rolled(7)) return Run(MakeRead(), PickMishap());
  if (rolled(4)) return Run(MakeReads(), PickMishap());
  if (rolled(15)) return Run(MakeWrite(), PickMishap());
  if (rolled(7)) return Run(MakeWrites(), PickMishap());
  if (rolled(5)) return Run(MakeKeep(), PickMishap());
  if (rolled(3)) return ReadAlongside();
  if (rolled(20)) return Run(MakeDecode(model_), PickMishap());
  if (rolled(6) && !recent_.empty()) {
    const Operation duplicate = recent_[UpTo(recent_.size() - 1)];
    ++tally_[model_.Predict(duplicate.effect) == Code::kAborted ? "duplicate, late" : "duplicate"];
    return Run(duplicate, PickMishap());
  }
  // Each is made as if those before it had succeeded.
  CacheModel hoped = model_;
  std::vector<Operation> burst(1 + UpTo(3));
  for (Operation& operation : burst) {
    operation = MakeDecode(hoped);
    if (hoped.Predict(operation.effect) == Code::kOk) hoped.Apply(operation.effect);
  }
  RunOnStream(burst, PickMishap());
}

RandomCaller::Mishap RandomCaller::PickMishap() {
  const uint32_t dice = may_abandon_ ? UpTo(99) : 99;
  return dice < 5    ? Mishap::kCancel
         : dice < 10 ? Mishap::kDeadline
         : dice < 11 ? Mishap::kCut
                     : Mishap::kNone;
}

void RandomCaller::Dawdle() {
  if (Percent(50)) std::this_thread::sleep_for(std::chrono::microseconds(UpTo(300)));
}

void RandomCaller::Suffer(Mishap mishap, grpc::ClientContext& context) {
  if (mishap != Mishap::kCancel && mishap != Mishap::kCut) return;
  Dawdle();
  if (mishap == Mishap::kCut) return link_->Cut();
  context.TryCancel();
}

absl::Status RandomCaller::Send(const std::string& method, const Message& request,
                                Message* response, Mishap mishap) {
  absl::Status status;
  {
    // gRPC rounds a deadline up to a millisecond, in which most calls are answered.
    RawCall call(mishap == Mishap::kDeadline ? Seconds(UpTo(2000) * 1e-6 - 1e-3) : kPatience);
    call.Start(*link_, method, ToBuffer(request.SerializeAsString()));
    Suffer(mishap, call.context());
    status = call.Finish(response);
  }
  ++tally_[method + " sent"];
  NoticeInterruption(status);
  if (mishap == Mishap::kCut) Reconnect();
  const bool abandoned = IsAbandoned(status);
  Check(!abandoned || mishap != Mishap::kNone, method, " got no answer: ", status.ToString());
  if (status.message() == kReplyLost) ++tally_[kReplyLost];
  ++tally_[absl::StrCat(abandoned ? "abandoned" : method, " ",
                        absl::StatusCodeToString(status.code()))];
  return status;
}

// It has no deadlines. A caller that hangs up only its own half still hears the outcome.
absl::Status RandomCaller::SendDirectly(const Operation& operation, Mishap mishap) {
  if (!direct_) {
    const auto serving = server_.Uninterrupted();
    direct_.emplace(Must(client_.GetInfo()));
  }
  v1::DecodeStreamRequest message;
  message.set_tag(tag_++);
  message.mutable_request()->CopyFrom(*operation.request);
  const bool sent = direct_->Send(message);
  ++tally_["DecodeStream sent"];
  if (mishap != Mishap::kNone) {
    Dawdle();
    direct_->HangUp(mishap == Mishap::kCancel ? SHUT_WR : SHUT_RDWR);
  }
  v1::DecodeStreamResponse reply;
  const bool heard = sent && direct_->Receive(reply);
  const absl::Status status = heard ? StatusOf(reply) : absl::UnavailableError("it has hung up");
  NoticeInterruption(status);
  Check(heard ? reply.tag() == message.tag() : mishap != Mishap::kNone && mishap != Mishap::kCancel,
        "a request on a direct stream got no answer of its own");
  Check(!IsAbandoned(status) || mishap != Mishap::kNone, "a direct call gave ", status.ToString());
  operation.response->CopyFrom(reply.response());
  const std::string code = absl::StatusCodeToString(status.code());
  ++tally_["direct " + code];
  if (heard) ++tally_["DecodeStream " + code];
  if (mishap != Mishap::kNone) {
    Check(!heard || !direct_->Receive(reply), "a request on a direct stream got a second reply");
    direct_.reset();
  }
  return status;
}

void RandomCaller::Run(const Operation& operation, Mishap mishap) {
  const auto send = [&](Mishap with) {
    if (operation.direct) return SendDirectly(operation, with);
    return Send(operation.method, *operation.request, operation.response.get(), with);
  };
  unheard_ = {operation.effect};
  const absl::Status status = send(mishap);
  if (mishap == Mishap::kDeadline && IsOverload(status)) return unheard_.clear();
  if (!IsAbandoned(status)) {
    Judge(operation, status);
  } else if (Percent(40) && send(Mishap::kNone).ok()) {
    // Should the first attempt still come, it will do the same again or be fenced out.
    ++tally_["retry"];
    Judge(operation, absl::OkStatus());
    for (const Access& access : operation.effect) {
      model_.sequences.at(access.id).may_repeat |= access.changes();
    }
  } else {
    Resolve();
  }
  unheard_.clear();
  if (IsAbandoned(status) && operation.shared) region_.reset();
  if (operation.shared || std::ranges::none_of(operation.effect, &Access::changes)) return;
  recent_.push_back(operation);
  if (recent_.size() > kRecentOperations) recent_.pop_front();
}

void RandomCaller::RunOnStream(const std::vector<Operation>& operations, Mishap mishap) {
  if (mishap == Mishap::kDeadline) mishap = Mishap::kNone;
  if (!stream_) {
    stream_.emplace(*link_);
    ++tally_["stream"];
  }
  const uint64_t first_tag = tag_;
  for (const Operation& operation : operations) {
    v1::DecodeStreamRequest message;
    message.set_tag(tag_++);
    message.mutable_request()->CopyFrom(*operation.request);
    unheard_.push_back(operation.effect);
    const bool sent = stream_->call->Write(message);
    if (!sent) server_.ThrowIfInterrupted();
    Check(sent, "the stream broke");
    ++tally_["DecodeStream sent"];
  }
  Suffer(mishap, stream_->context);

  // Only the replies for one sequence need come in order, so they are judged by their tags.
  std::map<uint64_t, v1::DecodeStreamResponse> replies;
  for (v1::DecodeStreamResponse reply;
       replies.size() < operations.size() && stream_->call->Read(&reply);) {
    const uint64_t tag = reply.tag();
    Check(tag >= first_tag && tag < tag_ && !replies.contains(tag), "tag ", tag, " is not due");
    if ((mishap != Mishap::kNone || server_.interrupted()) && IsAbandoned(StatusOf(reply))) break;
    ++tally_["DecodeStream " + absl::StatusCodeToString(StatusOf(reply).code())];
    replies[tag] = std::move(reply);
  }
  size_t judged = 0;
  for (; replies.contains(first_tag + judged); ++judged) {
    const v1::DecodeStreamResponse& reply = replies[first_tag + judged];
    operations[judged].response->CopyFrom(reply.response());
    Judge(operations[judged], StatusOf(reply));
    unheard_.erase(unheard_.begin());
  }
  if (judged < operations.size()) server_.ThrowIfInterrupted();
  if (mishap == Mishap::kNone) {
    Check(judged == operations.size(), "the stream ended with requests unanswered");
    if (Percent(10)) CloseStream();
    return;
  }
  CancelStream();
  if (mishap == Mishap::kCut) Reconnect();
  if (judged == operations.size()) return;
  ++tally_["abandoned stream"];
  Resolve();
  unheard_.clear();
  region_.reset();
}

void RandomCaller::CloseStream() {
  if (!stream_) return;
  stream_->call->WritesDone();
  v1::DecodeStreamResponse extra;
  Check(!stream_->call->Read(&extra), "a request on the stream got a second reply");
  const absl::Status status = FromGrpc(stream_->call->Finish());
  stream_.reset();
  NoticeInterruption(status);
  Must(status);
}

void RandomCaller::CancelStream() {
  if (!stream_) return;
  stream_->context.TryCancel();
  stream_->call->Finish();
  stream_.reset();
}

void RandomCaller::Reconnect() {
  CancelStream();
  const auto serving = server_.Uninterrupted();
  link_.emplace(server_.address());
  ++tally_["connection"];
}

void RandomCaller::NoticeInterruption(const absl::Status& status) const {
  if (IsAbandoned(status)) server_.ThrowIfInterrupted();
}

void RandomCaller::Judge(const Operation& operation, const absl::Status& status) {
  const Code predicted = model_.Predict(operation.effect);
  const bool full = predicted == Code::kOk && absl::IsResourceExhausted(status) &&
                    absl::StartsWith(status.message(), "the cache is full") &&
                    model_.MayNeedPages(operation.effect, shape_.page_tokens);
  const bool needs_rows = operation.method != "GetSequence" && !operation.effect.front().cut;
  const bool away = needs_rows && FoundNoRoom(operation.effect, status);
  Check(full || away || status.code() == predicted, operation.method, " gave ", status.ToString(),
        ", expected ", absl::StatusCodeToString(predicted));
  if (status.ok()) {
    model_.Apply(operation.effect);
    if (operation.shared) ++tally_[operation.method + " in shared memory"];
    return operation.check_response();
  }
  for (const SharedBuffer& output : operation.outputs) {
    Check(std::ranges::count(output.bytes(), 0xff) == std::ssize(output.bytes()),
          "a refused call wrote to shared memory");
  }
}

bool RandomCaller::FoundNoRoom(const Effect& effect, const absl::Status& status) {
  if (!shape_.HasHostTier() || !absl::IsResourceExhausted(status) ||
      !absl::StrContains(status.message(), "pages brought back")) {
    return false;
  }
  ++tally_["tiers: no room to come back"];
  return std::ranges::any_of(effect, [&](const Access& access) {
    const auto found = model_.sequences.find(access.id);
    return found != model_.sequences.end() && found->second.reserved_tokens == 0;
  });
}

v1::ReadKvResponse RandomCaller::ReadLayer(const std::string& id, uint32_t layer, uint32_t count) {
  v1::ReadKvRequest read;
  read.set_sequence_id(id);
  read.set_layer(layer);
  read.set_count(count);
  read.set_return_index_keys(true);
  v1::ReadKvResponse reply;
  absl::Status status;
  Eventually([&] {
    if (!status.ok()) server_.ThrowIfInterrupted();
    return !FoundNoRoom({{.id = id}}, status = Send("ReadKv", read, &reply));
  });
  Check(status.ok(), "reading ", id, " gave ", status.ToString());
  return reply;
}

void RandomCaller::Resolve() {
  std::vector<CacheModel> outcomes = model_.Outcomes(unheard_);
  std::set<std::string> changed;
  for (const Effect& effect : unheard_) {
    for (const Access& access : effect) {
      if (access.changes() && model_.sequences.contains(access.id)) changed.insert(access.id);
    }
  }
  if (changed.empty()) return;
  for (const std::string& id : changed) {
    const Operation fence = MakeTruncate(id, kLongestSequence, /*owner=*/0);
    unheard_.push_back(fence.effect);
    Must(Send(fence.method, *fence.request, nullptr));
    for (CacheModel& outcome : outcomes) outcome.Apply(fence.effect);
  }
  const auto found = std::ranges::find_if(outcomes, [&](const CacheModel& outcome) {
    return std::ranges::all_of(
        changed, [&](const std::string& id) { return ServerHolds(id, outcome.sequences.at(id)); });
  });
  Check(found != outcomes.end(), "an abandoned call left neither the old rows nor the new");
  if (outcomes.size() > 1) ++tally_[found == outcomes.begin() ? "fenced out" : "ran unheard"];
  model_ = *found;
  // A call may have run and left the same rows, and a kill would then cost them.
  for (auto& [id, sequence] : model_.sequences) {
    for (const CacheModel& outcome : outcomes) {
      sequence.saved_rows = std::min(sequence.saved_rows, outcome.sequences.at(id).saved_rows);
    }
  }
}

bool RandomCaller::ServerHolds(const std::string& id, const ModelSequence& sequence) {
  v1::GetSequenceRequest get;
  get.set_sequence_id(id);
  v1::GetSequenceResponse held;
  Must(Send("GetSequence", get, &held));
  if (!std::ranges::equal(held.lengths(), sequence.layers, {}, {}, &Rows::size)) return false;
  for (int layer = 0; layer < ModelSequence::kLayers; ++layer) {
    const v1::ReadKvResponse reply = ReadLayer(id, layer, held.lengths(layer));
    const Rows& rows = sequence.layers[layer];
    if (!HoldSameBytes(reply.rows(), pool_.Stored(rows)) ||
        !HoldSameBytes(reply.index_keys(),
                       index_pool_.Stored(shape_.HasIndex(layer) ? rows : Rows()))) {
      return false;
    }
  }
  return true;
}

int64_t RandomCaller::CheckAll() {
  for (const auto& [id, sequence] : model_.sequences) {
    Check(ServerHolds(id, sequence), "the rows of ", id, " are wrong");
  }
  return List();
}

Rows RandomCaller::PickRows(size_t count) {
  Rows rows(count);
  for (RowId& row : rows) row = UpTo(RowPool::kRows - 1);
  return rows;
}

std::string RandomCaller::PickId() {
  if (Percent(3)) return unknown_id_;
  return std::next(model_.sequences.begin(), UpTo(model_.sequences.size() - 1))->first;
}

uint64_t RandomCaller::PickOwner(const CacheModel& model, const std::string& id) {
  return Percent(4) ? 0 : Percent(3) ? random_() : OwnerOf(model, id);
}

uint64_t RandomCaller::OwnerOf(const CacheModel& model, const std::string& id) {
  const auto found = model.sequences.find(id);
  return found == model.sequences.end() ? 0 : found->second.owner;
}

uint32_t RandomCaller::LengthOf(const CacheModel& model, const std::string& id, uint32_t layer) {
  const auto found = model.sequences.find(id);
  return found == model.sequences.end() ? 0 : found->second.layers[layer].size();
}

}  // namespace mla::stress
