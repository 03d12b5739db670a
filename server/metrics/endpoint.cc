#include "server/metrics/endpoint.h"

#include <civetweb.h>

#include <array>

namespace mla {
namespace {

// Answers every request, so that civetweb's own file and script handlers are never reached.
int Respond(mg_connection* connection) {
  const mg_request_info& request = *mg_get_request_info(connection);
  const std::string method = request.request_method;
  if (request.local_uri == nullptr || std::string(request.local_uri) != "/metrics") {
    mg_send_http_error(connection, 404, "%s", "The only page is /metrics.");
    return 404;
  }
  if (method != "GET" && method != "HEAD") {
    mg_send_http_error(connection, 405, "%s", "Use GET.");
    return 405;
  }
  const std::string page = (*static_cast<std::function<std::string()>*>(request.user_data))();
  mg_send_http_ok(connection, "text/plain; version=0.0.4; charset=utf-8", std::ssize(page));
  if (method == "GET") mg_write(connection, page.data(), page.size());
  return 200;
}

}  // namespace

absl::Status MetricsEndpoint::CheckAddress(const Address& address) {
  if (!address.host.starts_with('[') || mg_check_feature(MG_FEATURES_IPV6) != 0) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError("expected an IPv4 address: this build's civetweb has no IPv6");
}

absl::StatusOr<std::unique_ptr<MetricsEndpoint>> MetricsEndpoint::Start(
    const Address& address, std::function<std::string()> render) {
  std::unique_ptr<MetricsEndpoint> endpoint(new MetricsEndpoint);
  endpoint->address_ = address;
  endpoint->render_ = std::move(render);

  const std::string ports = address.ToString();
  std::array<const char*, 7> options = {"listening_ports",    ports.c_str(), "num_threads", "4",
                                        "request_timeout_ms", "2000",        nullptr};
  const mg_callbacks callbacks = {.begin_request = Respond};
  endpoint->context_ = mg_start(&callbacks, &endpoint->render_, options.data());
  mg_server_port bound = {};
  if (endpoint->context_ == nullptr || mg_get_server_ports(endpoint->context_, 1, &bound) != 1) {
    return absl::UnavailableError("cannot listen on " + ports);
  }
  endpoint->address_.port = bound.port;
  return endpoint;
}

MetricsEndpoint::~MetricsEndpoint() {
  if (context_ != nullptr) mg_stop(context_);
}

}  // namespace mla
