#include "server/grpc/acceptor.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace mla {
namespace {

constexpr size_t kMaxRefused = 64;

void TuneSocket(int socket, bool is_unix) {
  const auto set = [&](int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
  };
  if (is_unix) {
    // Its buffer does not grow by itself, and each time that it fills, gRPC hands the rest of the
    // write to a sleeping thread. The kernel caps the size at net.core.wmem_max, and doubles it.
    set(SOL_SOCKET, SO_SNDBUF, 1 << 20);
    return;
  }
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // A host that has vanished is noticed after two minutes.
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 60);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set(IPPROTO_TCP, TCP_KEEPCNT, 6);
}

}  // namespace

int64_t Acceptor::MostDescriptors(int max_connections) {
  return 2 * int64_t{max_connections} + int64_t{kMaxRefused};
}

Acceptor::Acceptor(ListeningSockets sockets, Options options)
    : sockets_(std::move(sockets)),
      options_(std::move(options)),
      poller_(epoll_create1(EPOLL_CLOEXEC)),
      stop_(eventfd(0, EFD_CLOEXEC)) {}

absl::StatusOr<std::unique_ptr<Acceptor>> Acceptor::Start(ListeningSockets sockets,
                                                          Options options) {
  std::unique_ptr<Acceptor> acceptor(new Acceptor(std::move(sockets), std::move(options)));
  const auto watch = [&](const File& file) { return acceptor->Watch(file.get(), EPOLLIN); };
  if (!watch(acceptor->stop_) || !std::ranges::all_of(acceptor->sockets_.files(), watch)) {
    return absl::UnavailableError(absl::StrCat("cannot watch a socket: ", std::strerror(errno)));
  }
  acceptor->thread_ = std::thread(&Acceptor::Run, acceptor.get());
  return acceptor;
}

Acceptor::~Acceptor() {
  eventfd_write(stop_.get(), 1);
  if (thread_.joinable()) thread_.join();
}

bool Acceptor::Watch(int descriptor, uint32_t events) const {
  epoll_event event = {.events = events, .data = {.fd = descriptor}};
  return epoll_ctl(poller_.get(), EPOLL_CTL_ADD, descriptor, &event) == 0;
}

void Acceptor::Run() {
  pthread_setname_np(pthread_self(), "mla-accept");
  for (;;) {
    std::array<epoll_event, 64> events;
    const int count = epoll_wait(poller_.get(), events.data(), events.size(),
                                 refused_.empty() ? -1 : Refusal::kTime.count());
    std::vector<int> listeners;  // Served last, so that those who have left make room.
    for (int i = 0; i < count; ++i) {
      const int descriptor = events[i].data.fd;
      if (descriptor == stop_.get()) return;
      const MutexLock lock(mutex_);
      if (const auto ended = connections_.extract(descriptor)) {
        epoll_ctl(poller_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
        options_.on_count(-1);
      } else if (const auto refused = std::ranges::find(refused_, descriptor, &Refusal::descriptor);
                 refused != refused_.end()) {
        refused->Read();
      } else {
        listeners.push_back(descriptor);
      }
    }
    for (const int listener : listeners) Accept(listener);
    const auto now = std::chrono::steady_clock::now();
    while (!refused_.empty() &&
           (refused_.size() >= kMaxRefused || refused_.front().until() <= now)) {
      refused_.pop_front();
    }
  }
}

bool Acceptor::HasRoom() {
  const MutexLock lock(mutex_);
  return std::ssize(connections_) < options_.max_connections;
}

void Acceptor::Accept(int listener) {
  auto socket = std::make_shared<File>(AcceptConnection(listener));
  const int descriptor = socket->get();
  if (descriptor < 0) return;
  // With no events asked for, epoll tells only of a hang-up, and the calls' bytes wake nobody.
  const int copy = HasRoom() && Watch(descriptor, 0) ? fcntl(descriptor, F_DUPFD_CLOEXEC, 0) : -1;
  if (copy < 0) {
    epoll_ctl(poller_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
    return Refuse(std::move(*socket));
  }
  {
    const MutexLock lock(mutex_);
    connections_[descriptor] = std::move(socket);
  }
  options_.on_count(+1);
  TuneSocket(copy, sockets_.address().is_unix());
  options_.on_connection(listener, copy);
}

void Acceptor::Refuse(File socket) {
  options_.on_refusal();
  if (!options_.plaintext) return;
  // Edge-triggered, so that one that has had its answer need not be read again.
  Watch(socket.get(), EPOLLIN | EPOLLET);
  refused_.emplace_back(std::move(socket), options_.refusal);
}

void Acceptor::DropUnwritable(std::chrono::milliseconds patience) {
  std::vector<std::shared_ptr<File>> stuck;
  {
    const MutexLock lock(mutex_);
    for (const auto& connection : connections_) stuck.push_back(connection.second);
  }
  const auto writable = [](const std::shared_ptr<File>& socket) {
    pollfd watched = {socket->get(), POLLOUT};
    return poll(&watched, 1, 0) != 0;
  };
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (std::erase_if(stuck, writable); !stuck.empty(); std::erase_if(stuck, writable)) {
    if (std::chrono::steady_clock::now() >= deadline) break;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  for (const std::shared_ptr<File>& socket : stuck) shutdown(socket->get(), SHUT_RDWR);
}

}  // namespace mla
