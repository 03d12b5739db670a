// Sockets that listen.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/file.h"
#include "server/net/address.h"

namespace mla {

// The non-blocking sockets of one address: a name may stand for several. A wildcard serves both
// IPv4 and IPv6. A Unix socket's file is removed on destruction.
class ListeningSockets {
 public:
  // `type` is SOCK_STREAM or SOCK_SEQPACKET. A Unix socket that a killed server left behind is
  // replaced, but not a live one or any other file. It is an error if any of a name's addresses is
  // busy.
  static absl::StatusOr<ListeningSockets> Open(const Address& address, int type);

  ListeningSockets(ListeningSockets&&) = default;
  ~ListeningSockets();

  const Address& address() const { return address_; }  // With the port that was bound.
  const std::vector<File>& files() const { return files_; }
  bool is_local() const { return is_local_; }  // Whether only this host can reach them.

 private:
  explicit ListeningSockets(Address address) : address_(std::move(address)) {}

  // These return what is wrong, or nothing.
  std::string OpenUnix(int type);
  std::string OpenTcp();

  Address address_;
  std::vector<File> files_;
  bool is_local_ = true;
};

// The next connection, non-blocking, or -1. If descriptors have run out it pauses, since the
// listener would be ready again at once.
int AcceptConnection(int listener);

}  // namespace mla
