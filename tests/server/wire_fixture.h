// A real server and a bare gRPC stub, with short ways to say requests.
#pragma once

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <gtest/gtest.h>

#include <future>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/rows/host_rows.h"
#include "kernels/rows/reference.h"
#include "mla/rpc/status.pb.h"
#include "mla/v1/decode.grpc.pb.h"
#include "tests/support/server_process.h"

namespace mla {

using Code = grpc::StatusCode;
using Stub = v1::DecodeService::Stub;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

template <typename Message>
struct Reply {
  const Message* operator->() const { return &message; }

  grpc::Status status;
  Message message;
  v1::ErrorReason reason = v1::ERROR_REASON_UNSPECIFIED;
};

// The ErrorInfo in a status's details. Empty if there is none.
inline rpc::ErrorInfo ErrorInfoOf(const grpc::Status& status) {
  rpc::Status details;
  rpc::ErrorInfo info;
  if (!details.ParseFromString(status.error_details()) || details.details().empty()) return info;
  EXPECT_EQ(details.code(), status.error_code());
  EXPECT_EQ(details.message(), status.error_message());
  EXPECT_EQ(details.details(0).type_url(), "type.googleapis.com/google.rpc.ErrorInfo");
  EXPECT_TRUE(info.ParseFromString(details.details(0).value()));
  return info;
}

inline v1::ErrorReason ReasonIn(const grpc::Status& status) {
  v1::ErrorReason reason = v1::ERROR_REASON_UNSPECIFIED;
  const bool known = v1::ErrorReason_Parse("ERROR_REASON_" + ErrorInfoOf(status).reason(), &reason);
  return known ? reason : v1::ERROR_REASON_UNSPECIFIED;
}

template <typename Message>
void PrintTo(const Reply<Message>& reply, std::ostream* out) {
  *out << "code " << reply.status.error_code() << ", " << v1::ErrorReason_Name(reply.reason) << ": "
       << reply.status.error_message();
}

// Holds every test to the rule that the server gives its errors reasons.
template <typename Message>
void ExpectAReason(const Reply<Message>& reply) {
  const auto ok_or_from_grpc = ::testing::AnyOf(Code::OK, Code::CANCELLED, Code::DEADLINE_EXCEEDED,
                                                Code::UNAVAILABLE, Code::UNIMPLEMENTED);
  if (reply.reason != v1::ERROR_REASON_UNSPECIFIED) return;
  EXPECT_THAT(reply.status.error_code(), ok_or_from_grpc)
      << "no reason for: " << reply.status.error_message();
  EXPECT_EQ(reply.status.error_details(), "") << reply.status.error_message();
}

MATCHER(Succeeds, "") { return arg.status.ok(); }
MATCHER_P(FailsFor, reason, "") { return arg.reason == reason; }
MATCHER_P2(Fails, code, text, "") {
  return arg.status.error_code() == code &&
         arg.status.error_message().find(text) != std::string::npos;
}

inline v1::Tensor MakeTensor(v1::DType dtype, std::string data, std::string scales = "") {
  v1::Tensor tensor;
  tensor.set_dtype(dtype);
  tensor.set_data(std::move(data));
  tensor.set_scales(std::move(scales));
  return tensor;
}

inline v1::Tensor Encode(KvFormat format, const std::vector<float>& values) {
  const EncodedRows rows = EncodeRows(format, values);
  return MakeTensor(static_cast<v1::DType>(format), {rows.data.begin(), rows.data.end()},
                    {rows.scales.begin(), rows.scales.end()});
}

inline std::span<const uint8_t> Bytes(const std::string& text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

inline std::vector<double> ValuesOf(const v1::Tensor& tensor) {
  return reference::Decode(static_cast<DType>(tensor.dtype()), Bytes(tensor.data()),
                           Bytes(tensor.scales()));
}

// For each `c`, a row of 512 times c and then 64 zeros.
inline v1::Tensor FlatRows(const std::vector<float>& levels) {
  std::vector<float> values;
  for (const float level : levels) {
    values.insert(values.end(), kLatentValues, level);
    values.insert(values.end(), kRowValues - kLatentValues, 0);
  }
  return Encode(KvFormat::kBf16, values);
}

inline v1::Tensor ZeroRows(int64_t rows, DType dtype = DType::kBf16) {
  return MakeTensor(static_cast<v1::DType>(dtype), std::string(rows * DataBytes(dtype), '\0'),
                    std::string(rows * ScaleBytes(dtype), '\0'));
}

// A message from protobuf's text format.
template <typename Message>
Message FromText(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

// The first value of each row.
inline std::vector<double> LevelsOf(const v1::Tensor& rows) {
  const std::vector<double> values = ValuesOf(rows);
  std::vector<double> levels;
  for (size_t i = 0; i < values.size(); i += kRowValues) levels.push_back(values[i]);
  return levels;
}

struct ItemSpec {
  std::string id;
  int tokens = 1;
  std::vector<float> new_levels;  // For FlatRows.
  uint32_t position = 0;
};

// The query is 0, so each output is the mean of the visible rows.
inline v1::DecodeRequest MeanRequest(const std::vector<ItemSpec>& items, int heads = 1,
                                     DType query_type = DType::kBf16) {
  v1::DecodeRequest request;
  request.set_heads(heads);
  request.set_softmax_scale(1.0f / 24);
  request.set_return_lse(true);
  int tokens = 0;
  std::vector<float> levels;
  for (const ItemSpec& spec : items) {
    v1::DecodeItem& item = *request.add_items();
    item.set_sequence_id(spec.id);
    item.set_query_tokens(spec.tokens);
    item.set_new_rows(spec.new_levels.size());
    if (!spec.new_levels.empty()) item.set_position(spec.position);
    levels.insert(levels.end(), spec.new_levels.begin(), spec.new_levels.end());
    tokens += spec.tokens;
  }
  *request.mutable_query() = ZeroRows(tokens * heads, query_type);
  if (!levels.empty()) *request.mutable_new_rows() = FlatRows(levels);
  return request;
}

// Makes item `index` sparse. Items must be given their lists in order.
inline void ListRows(v1::DecodeRequest& request, int index, const std::vector<int32_t>& positions) {
  v1::DecodeItem& item = *request.mutable_items(index);
  item.set_listed_rows(positions.size() / item.query_tokens());
  request.mutable_listed_rows()->set_dtype(v1::DTYPE_I32);
  request.mutable_listed_rows()->mutable_data()->append(
      reinterpret_cast<const char*>(positions.data()), positions.size() * sizeof(int32_t));
}

// Expects all outputs of token t to be `means[t]`.
inline void ExpectMeans(const Reply<v1::DecodeResponse>& reply, const std::vector<double>& means,
                        int heads = 1) {
  ASSERT_THAT(reply, Succeeds());
  std::vector<double> expected;
  for (const double mean : means) expected.insert(expected.end(), heads * kLatentValues, mean);
  EXPECT_LE(reference::WorstQueryError(ValuesOf(reply->output()), expected),
            reference::kDefaultBound);
}

inline std::vector<std::string> Lines(const std::string& text) {
  return absl::StrSplit(text, '\n', absl::SkipEmpty());
}

// Whether `condition` comes true in good time.
template <typename Condition>
bool Eventually(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

class WireTest : public ::testing::Test {
 protected:
  // Starts a server that holds the empty sequences "a" and "b". Throws if it does not start.
  void Start(const std::vector<std::string>& flags = {},
             const std::string& program = "mla-server") {
    server_.reset();
    absl::StatusOr<std::unique_ptr<ServerProcess>> server = ServerProcess::Start(flags, program);
    if (!server.ok()) throw std::runtime_error(server.status().ToString());
    Connect(*std::move(server));
  }

  void Connect(std::unique_ptr<ServerProcess> server) {
    server_ = std::move(server);
    Dial(server_->address());
    for (const char* id : {"a", "b"}) EXPECT_THAT(Create(id), Succeeds());
  }

  // Calls go over a new connection from now on.
  void Dial(const std::string& target,
            const std::shared_ptr<grpc::ChannelCredentials>& credentials =
                grpc::InsecureChannelCredentials(),
            grpc::ChannelArguments arguments = {}) {
    arguments.SetMaxReceiveMessageSize(-1);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    channel_ = grpc::CreateCustomChannel(target, credentials, arguments);
    stub_ = v1::DecodeService::NewStub(channel_);
  }

  // A field of the log's `ready` line.
  std::string ReadyField(const std::string& name) const {
    const std::string log = server_->Log();
    const size_t begin = log.find('"' + name + "\":\"", log.find(R"("ready")")) + name.size() + 4;
    return log.substr(begin, log.find('"', begin) - begin);
  }

  static void ExpectNoStart(const std::vector<std::string>& flags, int exit_code,
                            const std::string& text) {
    const std::unique_ptr<ServerProcess> server = ServerProcess::Spawn(flags).value();
    EXPECT_EQ(server->Wait(std::chrono::seconds(60)), exit_code) << flags[0];
    EXPECT_THAT(Lines(server->Log()), ElementsAre(HasSubstr(text)));
  }

  template <typename Request, typename Response>
  Reply<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                    Response*),
                       const Request& request, grpc::ClientContext* context = nullptr) {
    grpc::ClientContext plain;
    Reply<Response> reply;
    reply.status = (*stub_.*method)(context != nullptr ? context : &plain, request, &reply.message);
    reply.reason = ReasonIn(reply.status);
    ExpectAReason(reply);
    return reply;
  }

  template <typename Request, typename Response>
  Reply<Response> Say(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                      const std::string& text) {
    return Call(method, FromText<Request>(text));
  }

  // Sends one message of any bytes to any method, and takes one back.
  Reply<std::string> RawCall(const std::string& method, const std::string& bytes,
                             const std::string& authorization = "") {
    const grpc::Slice slice(bytes);
    grpc::ClientContext context;
    if (!authorization.empty()) context.AddMetadata("authorization", authorization);
    grpc::CompletionQueue completions;
    grpc::ByteBuffer buffer;
    Reply<std::string> reply;
    const auto call = grpc::GenericStub(channel_).PrepareUnaryCall(
        &context, method, grpc::ByteBuffer(&slice, 1), &completions);
    call->StartCall();
    call->Finish(&buffer, &reply.status, &reply);
    void* tag = nullptr;
    bool ok = false;
    completions.Next(&tag, &ok);
    reply.reason = ReasonIn(reply.status);
    ExpectAReason(reply);
    if (grpc::Slice whole; buffer.DumpToSingleSlice(&whole).ok()) {
      reply.message.assign(whole.begin(), whole.end());
    }
    return reply;
  }

  // A HealthCheckRequest's only field is the service; the response's, 1 or 2 for not serving.
  std::string Health(const std::string& service = "") {
    const Reply<std::string> reply =
        RawCall("/grpc.health.v1.Health/Check",
                std::string{'\x0a', static_cast<char>(service.size())} + service);
    if (reply.message == "\x08\x01") return "SERVING";
    return reply.message == "\x08\x02" ? "NOT_SERVING" : "unknown: " + reply.status.error_message();
  }

  template <typename Request>
  static Request About(const std::string& id) {
    Request request;
    request.set_sequence_id(id);
    return request;
  }

  Reply<v1::GetInfoResponse> Info() { return Call(&Stub::GetInfo, {}); }

  Reply<v1::CreateSequenceResponse> Create(const std::string& id) {
    return Call(&Stub::CreateSequence, About<v1::CreateSequenceRequest>(id));
  }

  Reply<v1::GetSequenceResponse> Get(const std::string& id) {
    return Call(&Stub::GetSequence, About<v1::GetSequenceRequest>(id));
  }

  Reply<v1::ReleaseSequenceResponse> Release(const std::string& id) {
    return Call(&Stub::ReleaseSequence, About<v1::ReleaseSequenceRequest>(id));
  }

  Reply<v1::ForkSequenceResponse> Fork(const std::string& parent, const std::string& id,
                                       std::optional<uint32_t> length = std::nullopt) {
    auto request = About<v1::ForkSequenceRequest>(id);
    request.set_parent_id(parent);
    if (length) request.set_length(*length);
    return Call(&Stub::ForkSequence, request);
  }

  Reply<v1::TruncateSequenceResponse> Truncate(const std::string& id, uint32_t length,
                                               uint64_t revision = 0) {
    auto request = About<v1::TruncateSequenceRequest>(id);
    request.set_length(length);
    request.set_revision(revision);
    return Call(&Stub::TruncateSequence, request);
  }

  Reply<v1::WriteKvResponse> Write(const std::string& id, uint32_t position, v1::Tensor rows,
                                   uint32_t layer = 0, uint64_t revision = 0) {
    auto request = About<v1::WriteKvRequest>(id);
    request.set_position(position);
    request.set_layer(layer);
    request.set_revision(revision);
    *request.mutable_rows() = std::move(rows);
    return Call(&Stub::WriteKv, request);
  }

  Reply<v1::ReadKvResponse> Read(const std::string& id, uint32_t position, uint32_t count,
                                 uint32_t layer = 0) {
    auto request = About<v1::ReadKvRequest>(id);
    request.set_position(position);
    request.set_count(count);
    request.set_layer(layer);
    return Call(&Stub::ReadKv, request);
  }

  Reply<v1::DecodeResponse> Decode(const v1::DecodeRequest& request) {
    return Call(&Stub::Decode, request);
  }

  std::future<Reply<v1::DecodeResponse>> DecodeLater(const v1::DecodeRequest& request,
                                                     grpc::ClientContext* context = nullptr) {
    return std::async(std::launch::async,
                      [this, request, context] { return Call(&Stub::Decode, request, context); });
  }

  double Metric(const std::string& series) const { return server_->Metric(series).value_or(-1); }

  double Calls(const std::string& method, const std::string& status) const {
    return Metric(absl::StrCat("mla_calls_total{method=\"", method, "\",status=\"", status, "\"}"));
  }

  std::unique_ptr<ServerProcess> server_;
  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<Stub> stub_;
};

}  // namespace mla
