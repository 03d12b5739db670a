#include "server/grpc/entrance.h"

#include <grpcpp/impl/server_builder_plugin.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/security/tls_credentials_options.h>

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/grpc/rich_status.h"

namespace mla {
namespace {

// A restart would lose the cache, so renewed certificates are taken up while the server runs.
constexpr int kTlsRereadSeconds = 1;

// Recent versions of gRPC deprecate these calls, in favour of ones that Debian 12's lacks.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
std::shared_ptr<grpc::ServerCredentials> CredentialsFor(const TlsFiles& tls) {
  if (!tls.enabled()) return grpc::InsecureServerCredentials();
  grpc::experimental::TlsServerCredentialsOptions options(
      std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
          tls.key, tls.cert, tls.client_ca, kTlsRereadSeconds));
  options.watch_identity_key_cert_pairs();
  if (!tls.client_ca.empty()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(options);
}
#pragma GCC diagnostic pop

class TransportOption final : public grpc::ServerBuilderOption {
 public:
  explicit TransportOption(bool reflection) : reflection_(reflection) {}

  void UpdateArguments(grpc::ChannelArguments* arguments) override {
    // The largest frames that HTTP/2 allows. The windows are left to gRPC's probing, without which
    // a connection's stays at 64 KiB, whatever its streams' are.
    arguments->SetInt(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (1 << 24) - 1);
    arguments->SetInt(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);  // See inflate.h.
    // Never cut a caller off for its keepalive pings, which cost less than any call.
    arguments->SetInt(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  }

  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    if (!reflection_) plugins->clear();
  }

 private:
  const bool reflection_;
};

}  // namespace

void ConfigureBuilder(grpc::ServerBuilder& builder, bool reflection) {
  builder.SetOption(std::make_unique<TransportOption>(reflection));
}

Entrance::Entrance(grpc::ServerBuilder& builder, ListeningSockets sockets, const TlsFiles& tls)
    : sockets_(std::move(sockets)),
      plaintext_(!tls.enabled()),
      grpc_(builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
          CredentialsFor(tls))) {}

absl::Status Entrance::Open(int max_connections, const ServiceParts& parts) {
  Metrics& metrics = parts.metrics;
  const absl::Status full = WithReason(
      Reason::kOverloaded,
      absl::UnavailableError(absl::StrCat("the server is at max_connections, ", max_connections)));
  const auto hand_over = [this](int listener, int socket) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
    connection.listener_fd = listener;
    connection.fd = socket;
    grpc_->HandleNewConnection(&connection);
  };
  MLA_ASSIGN_OR_RETURN(
      acceptor_,
      Acceptor::Start(
          std::move(sockets_),
          {.max_connections = max_connections,
           .plaintext = plaintext_,
           .refusal = ToGrpc(full, parts.info.instance_id()),
           .on_connection = hand_over,
           .on_count = [&metrics](int change) { metrics.CountConnections(change); },
           .on_refusal =
               [&parts] {
                 parts.metrics.CountRefusedConnection();
                 parts.engine
                     .RenewAll();  // It may be an owner of sequences, whose lease must not suffer.
               }}));
  return absl::OkStatus();
}

}  // namespace mla
