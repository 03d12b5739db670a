// Serves /metrics over HTTP. It uses civetweb as prometheus-cpp's Exposer does, because the Exposer
// adds series of its own whose names cannot be made to start with mla_.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/net/address.h"

struct mg_context;

namespace mla {

class MetricsEndpoint {
 public:
  // Refuses an IPv6 address if civetweb was built without IPv6, as Debian 12's is.
  static absl::Status CheckAddress(const Address& address);

  // `render` is called on the endpoint's threads until it is destroyed.
  static absl::StatusOr<std::unique_ptr<MetricsEndpoint>> Start(
      const Address& address, std::function<std::string()> render);
  ~MetricsEndpoint();

  const Address& address() const { return address_; }  // With the port that was bound.

 private:
  MetricsEndpoint() = default;

  Address address_;
  std::function<std::string()> render_;
  mg_context* context_ = nullptr;
};

}  // namespace mla
