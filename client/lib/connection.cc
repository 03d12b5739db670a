#include "connection.h"

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <sched.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "chain.h"
#include "forks.h"
#include "kernels/rows/shapes.h"
#include "reasons.h"

namespace mla {
namespace {

// Polling costs a core, which a small machine cannot spare.
std::chrono::microseconds DefaultSpinTime() {
  cpu_set_t cores;
  const bool few = sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) < 4;
  return std::chrono::microseconds(few ? 0 : 5000);
}

uint64_t FeatureBit(int feature) {
  return feature > 0 && feature < 64 ? uint64_t{1} << feature : 0;
}

absl::Status LacksFeatureError(absl::string_view request, v1::Feature feature) {
  return absl::InvalidArgumentError(
      absl::StrCat(request, ", but the server lacks ", v1::Feature_Name(feature)));
}

}  // namespace

// All that gRPC uses until `finish` is done, which can be after its caller has given up.
struct ClientConnection::UnaryCall {
  std::shared_ptr<Dialer::Line> line;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
  Poller::Operation finish;
  grpc::ByteBuffer reply;
  grpc::Status status;
};

absl::StatusOr<std::shared_ptr<ClientConnection>> ClientConnection::Open(
    const std::string& target, const ClientOptions& options) {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  if (target.empty()) {
    return absl::InvalidArgumentError("target is empty, expected HOST:PORT or unix:PATH");
  }
  std::unique_ptr<ClientToken> token;
  if (!options.token_file.empty()) {
    MLA_ASSIGN_OR_RETURN(token, ClientToken::Open(options.token_file));
  }
  WatchForForks();
  MLA_ASSIGN_OR_RETURN(auto credentials, ClientCredentials(options.tls));
  return MakeForThisProcess<ClientConnection>(target, std::move(credentials), std::move(token),
                                              options);
}

ClientConnection::ClientConnection(const std::string& target,
                                   std::shared_ptr<grpc::ChannelCredentials> credentials,
                                   std::shared_ptr<ClientToken> token, const ClientOptions& options,
                                   size_t lane)
    : target(target),
      token(std::move(token)),
      connect_timeout(options.connect_timeout),
      call_timeout(options.call_timeout),
      spin_time(lane > 0 ? std::chrono::microseconds(0)
                         : options.spin_time.value_or(DefaultSpinTime())),
      completions(Completions::Of(lane)),
      dialer(target, credentials, options),
      credentials_(std::move(credentials)),
      options_(options) {}

Client ClientConnection::OpenLane(size_t lane) const {
  const auto connection =
      MakeForThisProcess<ClientConnection>(target, credentials_, token, options_, lane);
  connection->limits = limits;
  return Client(connection);
}

void ClientConnection::Learn(const v1::GetInfoResponse& info) {
  uint64_t bits = 0;
  for (const int feature : info.features()) bits |= FeatureBit(feature);
  page_tokens_ = info.page_tokens();
  direct_stream_key_ = info.direct_stream_key();
  feature_bits_ = bits;
  renewal_interval_ = std::chrono::ceil<std::chrono::microseconds>(
      std::chrono::duration<double>(info.idle_lease_seconds() / 4));
  dialer.SetKeepalive(Supports(v1::FEATURE_KEEPALIVE));
}

void ClientConnection::LearnFrom(const ClientConnection& other) {
  feature_bits_ = other.feature_bits_.load();
  renewal_interval_ = other.renewal_interval();
  dialer.SetKeepalive(Supports(v1::FEATURE_KEEPALIVE));
}

bool ClientConnection::Supports(v1::Feature feature) const {
  return (feature_bits_ & FeatureBit(feature)) != 0;
}

absl::Status ClientConnection::Require(v1::Feature feature, absl::string_view why) const {
  return Supports(feature) ? absl::OkStatus() : LacksFeatureError(why, feature);
}

void ClientConnection::Start(UnaryCall& call, const std::string& path,
                             const grpc::ByteBuffer& request,
                             std::chrono::milliseconds timeout) const {
  call.line = dialer.line();
  call.context.set_deadline(std::chrono::system_clock::now() + timeout);
  call.reader = grpc::GenericStub(call.line->channel)
                    .PrepareUnaryCall(WithToken(call.context), path, request, completions.queue());
  call.reader->StartCall();
  call.reader->Finish(&call.reply, &call.status, call.finish.Begin());
}

absl::Status ClientConnection::Call(const std::string& path, const Message& request, Keeper keeper,
                                    Message& response, const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  const size_t bytes = request.ByteSizeLong();
  MLA_RETURN_IF_ERROR(CheckSize(request, bytes));
  if (options.stop.stop_requested()) return absl::CancelledError("the call was stopped");

  const auto call = std::make_shared<UnaryCall>();
  const std::chrono::milliseconds timeout = Timeout(options);
  const Clock::time_point begin = Clock::now();
  const std::stop_callback cancel(options.stop, [&call] { call->context.TryCancel(); });
  Start(*call, path, Serialise({}, request, bytes, std::move(keeper)), timeout);
  const auto unanswered = [&](const char* why) {
    if (options.stop.stop_requested()) return absl::CancelledError(why);
    const bool late = std::chrono::system_clock::now() >= call->context.deadline();
    return late ? absl::DeadlineExceededError(why) : absl::UnavailableError(why);
  };

  Poller& poller = completions.poller();
  const Clock::time_point give_up = Clock::now() + timeout + Poller::kEndingTime;
  absl::Status outcome;
  if (!poller.Wait(call->finish, give_up, spin_time, options.stop)) {
    call->context.TryCancel();
    poller.Abandon(call->finish, call);
    outcome = unanswered("the call ended before the server had answered");
  } else if (!call->status.ok()) {
    outcome = MakeStatus(call->status);
  } else if (!call->reply.Valid()) {
    // gRPC can keep the status of a call that it ends just as the reply comes.
    outcome = unanswered("the call took effect, but its reply was lost");
  } else if (!grpc::SerializationTraits<Message>::Deserialize(&call->reply, &response).ok()) {
    outcome =
        absl::InternalError(absl::StrCat("the reply is not a valid ", response.GetTypeName()));
  }
  if (CameFromServer(outcome)) {
    call->line->NoteAnswer();
  } else if (absl::IsDeadlineExceeded(outcome)) {
    dialer.NoteTimeout(*call->line, begin);
  }
  return outcome;
}

void ClientConnection::Post(const std::string& method, const Message& request) const {
  const auto call = std::make_shared<UnaryCall>();
  Start(*call, MethodPath(method), Serialise({}, request, request.ByteSizeLong(), nullptr),
        CallLimit::kLongestTimeout);
  completions.poller().Abandon(call->finish, call);
}

absl::StatusOr<ClientConnection::Ticket> ClientConnection::TakeTicket(
    std::chrono::milliseconds timeout) {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  if (!CallLimit::Covers(timeout)) return Ticket();
  int64_t in_flight = 0;
  {
    const MutexLock lock(mutex_);
    if (Ticket ticket = limit_.Admit(timeout, Clock::now())) return ticket;
    in_flight = limit_.in_flight();
  }
  return MakeStatus(grpc::RESOURCE_EXHAUSTED,
                    absl::StrCat("the queue is full: behind this connection's ", in_flight,
                                 " calls, one with a timeout of ", timeout.count(),
                                 " ms would be late, so it was not sent"),
                    v1::ERROR_REASON_OVERLOADED);
}

void ClientConnection::Finish(const Ticket& ticket, const absl::Status& outcome) {
  if (!ticket) return;
  CallLimit::Ending ending = CallLimit::Ending::kDropped;
  // A reader's wait for its writer says nothing of the load.
  if (absl::IsDeadlineExceeded(outcome) &&
      ErrorReasonOf(outcome) != v1::ERROR_REASON_ROWS_NOT_WRITTEN) {
    ending = CallLimit::Ending::kTimedOut;
  } else if (CameFromServer(outcome)) {
    ending = CallLimit::Ending::kAnswered;
  }
  const MutexLock lock(mutex_);
  limit_.Finish(*ticket, ending, Clock::now());
}

void ClientConnection::RenewRefused(const std::vector<std::string>& ids) {
  v1::RenewLeasesRequest renewal;
  {
    const MutexLock lock(mutex_);
    if (const Clock::time_point now = Clock::now(); now - renewed_since_ > renewal_interval()) {
      renewed_.clear();
      renewed_since_ = now;
    }
    for (const std::string& id : ids) {
      if (renewed_.insert(id).second) renewal.add_sequence_ids(id);
    }
  }
  if (renewal.sequence_ids().empty()) return;
  if (Supports(v1::FEATURE_RENEW_LEASES)) return Post("RenewLeases", renewal);
  for (const std::string& id : renewal.sequence_ids()) {
    v1::GetSequenceRequest request;
    request.set_sequence_id(id);
    Post("GetSequence", request);
  }
}

absl::Status ClientConnection::CheckSize(const Message& request, size_t bytes) const {
  if (limits.max_message_bytes() == 0 || bytes <= limits.max_message_bytes()) {
    return absl::OkStatus();
  }
  return MakeStatus(
      grpc::RESOURCE_EXHAUSTED,
      absl::StrCat(request.GetTypeName(), " has ", bytes,
                   " bytes, above the server's max_message_bytes of ", limits.max_message_bytes()),
      v1::ERROR_REASON_MESSAGE_TOO_LARGE);
}

absl::Status ClientConnection::CheckRowWidth(uint32_t row_width) const {
  if (ShapeOfWidth(row_width) == kDefaultShape) return absl::OkStatus();
  return Require(v1::FEATURE_ROW_WIDTHS, "row_width is not 576");
}

absl::Status ClientConnection::CheckSupported(const v1::DecodeRequest& request) const {
  MLA_RETURN_IF_ERROR(CheckRowWidth(request.row_width()));
  if (request.has_listed_rows() && limits.max_listed_rows() == 0) {
    return absl::InvalidArgumentError("listed_rows is set, but the server's max_listed_rows is 0");
  }
  const v1::DType output = request.output_dtype();
  if (output != v1::DTYPE_UNSPECIFIED && output != v1::DTYPE_BF16) {
    MLA_RETURN_IF_ERROR(Require(v1::FEATURE_F32_OUTPUT, "output_dtype is not BF16"));
  }
  if (request.precision() == v1::PRECISION_BF16) {
    MLA_RETURN_IF_ERROR(Require(v1::FEATURE_PRECISION_BF16, "precision is PRECISION_BF16"));
  }
  if (!request.sinks().empty()) MLA_RETURN_IF_ERROR(Require(v1::FEATURE_SINKS, "sinks is set"));
  if (request.has_index() || HasIndexKeys(request)) {
    MLA_RETURN_IF_ERROR(Require(v1::FEATURE_INDEXER, "index or new_index_keys is set"));
  }
  for (const v1::DecodeItem& item : request.items()) {
    MLA_RETURN_IF_ERROR(CheckSupported(!IsChain(item.parents()), item.has_wait_for_length()));
  }
  return absl::OkStatus();
}

absl::Status ClientConnection::CheckSupported(bool has_tree, bool has_reader) const {
  if (has_tree) MLA_RETURN_IF_ERROR(Require(v1::FEATURE_DRAFT_TREES, "parents is not a chain"));
  return has_reader ? Require(v1::FEATURE_READERS, "an item is a reader") : absl::OkStatus();
}

absl::Status ClientConnection::CheckOutputType(v1::DType asked,
                                               const v1::DecodeResponse& response) {
  if (asked != v1::DTYPE_F32 || response.output().dtype() == asked) return absl::OkStatus();
  return LacksFeatureError("the call took effect with a bf16 output: output_dtype is F32",
                           v1::FEATURE_F32_OUTPUT);
}

std::chrono::milliseconds ClientConnection::Timeout(const CallOptions& options) const {
  // Longer ones, such as milliseconds::max(), would overflow the clock.
  return std::clamp<std::chrono::milliseconds>(options.timeout.value_or(call_timeout), {},
                                               std::chrono::years(100));
}

grpc::ClientContext* ClientConnection::WithToken(grpc::ClientContext& context) const {
  if (token) context.AddMetadata("authorization", "Bearer " + token->Get());
  return &context;
}

}  // namespace mla
