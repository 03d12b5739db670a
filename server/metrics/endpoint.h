// Serves /metrics over HTTP. prometheus-cpp's own Exposer adds series whose names cannot be made to
// start with mla_, and Debian builds it without IPv6.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/net/socket.h"

struct MHD_Daemon;

namespace mla {

class MetricsEndpoint {
 public:
  using Renderer = std::function<std::string()>;

  // `render` is called on the endpoint's threads until it is destroyed.
  static absl::StatusOr<std::unique_ptr<MetricsEndpoint>> Start(ListeningSockets sockets,
                                                                Renderer render);
  ~MetricsEndpoint();

  const Address& address() const { return sockets_.address(); }

 private:
  MetricsEndpoint(ListeningSockets sockets, Renderer render)
      : sockets_(std::move(sockets)), render_(std::move(render)) {}

  const ListeningSockets sockets_;
  Renderer render_;
  std::vector<MHD_Daemon*> daemons_;  // One for each socket.
};

}  // namespace mla
