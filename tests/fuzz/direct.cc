// Packets that are nearly right on a direct stream, through the server's own sockets and threads.
#include <sys/socket.h>
#include <sys/un.h>

#include <future>

#include "server/engine/engine_thread.h"
#include "server/grpc/libraries.h"
#include "server/grpc/rpc_server.h"
#include "server/net/region_socket.h"
#include "tests/fuzz/request_maker.h"

namespace mla::fuzz {
namespace {

constexpr size_t kMaxRequestBytes = 64 << 10;
constexpr size_t kMaxReplyBytes = 16 << 10;  // That the clients have room for.

// Serves until the process ends, at abstract addresses, which leave no files.
class DirectServer {
 public:
  explicit DirectServer(Rig& rig)
      : info_(DescribeServer(rig.backend->info(), rig.layout)),
        metrics_(rig.backend->info(), rig.layout),
        engine_(*rig.backend, rig.layout, {}, {}) {
    ConfigureRpcLibraries();
    const Address address = {.unix_path = Name("grpc-")};
    rpc_ = RpcServer::Start({.listen = ListeningSockets::Open(address, SOCK_STREAM).value(),
                             .receive_bytes = 1 << 20},
                            {info_, rig.layout, engine_, queue_, metrics_, rig.buffers,
                             &rig.regions, /*tokens=*/nullptr, /*saver=*/nullptr})
               .value();
    socket_ = RegionSocket::Open(*rig.backend, {.listen = {Address()},
                                                .instance_id = info_.instance_id(),
                                                .on_usage = [](Regions::Usage) {}})
                  .value();
    socket_thread_ = socket_->Serve(std::bind_front(&RpcServer::ServeDirectly, rpc_.get()));
  }

  uint64_t key() const { return socket_->direct_stream_key(); }
  int64_t queued_bytes() const { return queue_.used_bytes(); }

  File Connect() const {
    File link(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
    sockaddr_un address = {.sun_family = AF_UNIX};
    const socklen_t size =
        offsetof(sockaddr_un, sun_path) + Name("mla-").copy(address.sun_path, std::string::npos);
    Require(connect(link.get(), reinterpret_cast<sockaddr*>(&address), size) == 0, "it listens");
    return link;
  }

  absl::Status Do(Operation operation) {
    std::promise<absl::Status> answer;
    std::future<absl::Status> answered = answer.get_future();
    Request request = {.operation = std::move(operation), .on_done = [&](absl::Status status) {
                         std::exchange(answer, {}).set_value(std::move(status));
                       }};
    engine_.Submit(request, Clock::now());
    return answered.get();
  }

 private:
  std::string Name(const char* kind) const {
    return std::string(1, '\0') + kind + info_.instance_id();
  }

  const v1::GetInfoResponse info_;
  Metrics metrics_;
  QueueBudget queue_{1 << 20};
  Engine engine_;
  EngineThread engine_thread_{engine_, {}};
  std::unique_ptr<RpcServer> rpc_;
  std::unique_ptr<RegionSocket> socket_;
  std::jthread socket_thread_;
};

class Conversation : RequestMaker {
 public:
  explicit Conversation(std::string_view input) : RequestMaker(input, /*shared=*/true) {}

  void Run() {
    static DirectServer& server = *new DirectServer(rig_);
    for (const char* id : kIds) Require(server.Do(CreateOp{id}).ok(), "a create succeeds");
    link_ = server.Connect();
    if (Open(server.key())) {
      for (int call = 0; call < 8 && !choices_.empty() && Call();) ++call;
      shutdown(link_.get(), SHUT_WR);
    }
    Require(Receive().empty(), "nothing is answered twice");
    Require(server.queued_bytes() == 0, "a stream that has ended holds nothing");
    for (const char* id : kIds) Require(server.Do(ReleaseOp{id}).ok(), "a release succeeds");
  }

 private:
  bool Open(uint64_t key) {
    v1::RegisterRegionRequest request;
    request.set_direct_stream_key(key);
    const std::string packet = Send(request);
    v1::RegisterRegionResponse response;
    Require(response.ParseFromString(Receive()), "an opening is answered");
    const bool right = packet.size() < kMaxRequestBytes / 2 && request.ParseFromString(packet) &&
                       request.direct_stream_key() == key;
    Require((response.region_id() == key) == right, "the key opens a stream, and nothing else");
    Require(right == (response.code() == 0), "a refusal says so");
    return right;
  }

  // Returns whether the stream is still open.
  bool Call() {
    v1::DecodeStreamRequest message;
    message.set_tag(1 + choices_.Bits(2));
    v1::DecodeRequest& request = *message.mutable_request() = MakeDecode();
    if (!choices_.Rarely()) PlaceResults(request);
    const std::string packet = Send(message);
    const bool valid = packet.size() <= kMaxRequestBytes && message.ParseFromString(packet);
    const bool hangs_up = choices_.Rarely() || HasReaders(message.request());  // Or it would wait.
    if (hangs_up) shutdown(link_.get(), SHUT_WR);

    const std::string answer = Receive();
    v1::DecodeStreamResponse reply;
    Require(!answer.empty() && reply.ParseFromString(answer), "a request is answered");
    Require(!valid || reply.tag() == message.tag(), "a reply has its request's tag");
    Require(valid || reply.code() != 0, "only a valid request succeeds");
    Require((reply.code() == 0) == (reply.reason() == v1::ERROR_REASON_UNSPECIFIED),
            "an error has a reason");
    const v1::DecodeResponse& results = reply.response();
    Require(results.output().data().empty() && results.lse().data().empty() &&
                results.chosen_rows().data().empty(),
            "results go only to regions");
    return !hangs_up;
  }

  // One after another, so that they are seldom refused.
  void PlaceResults(v1::DecodeRequest& request) {
    uint64_t tokens = 0;
    for (const v1::DecodeItem& item : request.items()) tokens += item.query_tokens();
    const uint64_t queries = tokens * request.heads();
    uint64_t end = 0;
    const auto next = [&](uint64_t bytes) {
      v1::RegionSpan span = Span(bytes);
      span.set_offset(std::exchange(end, end + bytes));
      return span;
    };
    *request.mutable_output_to() = next(queries * OutputBytes(request));
    request.clear_lse_to();
    if (request.return_lse()) *request.mutable_lse_to() = next(queries * 4);
    if (!request.index().return_rows()) return;
    *request.mutable_index()->mutable_rows_to() = next(tokens * request.index().top_k() * 4);
  }

  // Now and then it is cut, changed or lengthened. Returns what was sent.
  std::string Send(const google::protobuf::Message& message) {
    std::string packet = message.SerializeAsString();
    if (choices_.Rarely()) packet.resize(1 + choices_.Bits(2) % packet.size());
    while (choices_.Rarely()) {
      packet[choices_.Bits(2) % packet.size()] = static_cast<char>(choices_.Bits(1));
    }
    if (choices_.Rarely()) packet.resize(kMaxRequestBytes - 1 + choices_.Below(4), 0x78);
    packet.resize(std::min(packet.size(), 2 * kMaxRequestBytes));  // So that the socket takes it.
    Require(send(link_.get(), packet.data(), packet.size(), MSG_NOSIGNAL) == std::ssize(packet),
            "a stream outlasts bad requests");
    return packet;
  }

  // Empty at the stream's end.
  std::string Receive() {
    std::string packet(kMaxReplyBytes + 1, '\0');
    const ssize_t size = TEMP_FAILURE_RETRY(recv(link_.get(), packet.data(), packet.size(), 0));
    Require(size >= 0 && size < std::ssize(packet), "a reply fits the clients' room");
    packet.resize(size);
    return packet;
  }

  File link_{-1};
};

}  // namespace

void DirectStream(std::string_view input) {
  // The first choice is the rig. There is one server, so it is always one with index keys.
  const char rig = 2 * std::size(kRowLayouts);
  Conversation(rig + std::string(input)).Run();
}

}  // namespace mla::fuzz
