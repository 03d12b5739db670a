#include "server/metrics/endpoint.h"

#include <microhttpd.h>

#include <string_view>

namespace mla {
namespace {

// More scrapers wait to be accepted, and an idle connection soon makes room for them.
constexpr unsigned kMaxScrapers = 32;
constexpr unsigned kIdleSeconds = 2;

MHD_Result SendPage(MHD_Connection* connection, unsigned status, std::string text) {
  MHD_Response* const response =
      MHD_create_response_from_buffer(text.size(), text.data(), MHD_RESPMEM_MUST_COPY);
  if (response == nullptr) return MHD_NO;
  MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                          "text/plain; version=0.0.4; charset=utf-8");
  const MHD_Result result = MHD_queue_response(connection, status, response);
  MHD_destroy_response(response);
  return result;
}

MHD_Result Respond(void* render, MHD_Connection* connection, const char* path, const char* method,
                   const char* /*version*/, const char* /*body*/, size_t* /*body_bytes*/,
                   void** /*state*/) {
  using std::string_view_literals::operator""sv;
  if (path != "/metrics"sv) {
    return SendPage(connection, MHD_HTTP_NOT_FOUND, "The only page is /metrics.");
  }
  if (method != "GET"sv && method != "HEAD"sv) {
    return SendPage(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "Use GET.");
  }
  return SendPage(connection, MHD_HTTP_OK, (*static_cast<MetricsEndpoint::Renderer*>(render))());
}

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsEndpoint>> MetricsEndpoint::Start(ListeningSockets sockets,
                                                                        Renderer render) {
  std::unique_ptr<MetricsEndpoint> endpoint(
      new MetricsEndpoint(std::move(sockets), std::move(render)));
  for (const File& socket : endpoint->sockets_.files()) {
    MHD_Daemon* const daemon = MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, /*port=*/0, nullptr, nullptr, Respond,
        &endpoint->render_, MHD_OPTION_LISTEN_SOCKET, socket.get(), MHD_OPTION_CONNECTION_LIMIT,
        kMaxScrapers, MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds, MHD_OPTION_END);
    if (daemon == nullptr) return absl::UnavailableError("cannot start the HTTP server");
    endpoint->daemons_.push_back(daemon);
  }
  return endpoint;
}

MetricsEndpoint::~MetricsEndpoint() {
  for (MHD_Daemon* const daemon : daemons_) {
    MHD_quiesce_daemon(daemon);  // Hands the socket back, which it would otherwise close.
    MHD_stop_daemon(daemon);
  }
}

}  // namespace mla
