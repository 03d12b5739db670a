// An EventQueue of sockets that have become readable.
#pragma once

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <atomic>
#include <cerrno>

#include "absl/status/status.h"
#include "server/base/file.h"
#include "server/grpc/event_queue.h"

namespace mla {

class SocketQueue final : public EventQueue {
 public:
  absl::Status Open() {
    absl::Status status = Control(EPOLL_CTL_ADD, push_.get(), EPOLLIN | EPOLLET, &kPush);
    status.Update(Control(EPOLL_CTL_ADD, shutdown_.get(), EPOLLIN, &kShutdown));
    return status;
  }

  // Each of these brings one event, once the socket has a message or has ended. Closing a socket
  // whose event has come out is all that it takes to forget it.
  absl::Status Watch(int socket, const Completion& completion) {
    return Control(EPOLL_CTL_ADD, socket, EPOLLIN | EPOLLONESHOT, &completion);
  }
  void WatchAgain(int socket, const Completion& completion) {
    Control(EPOLL_CTL_MOD, socket, EPOLLIN | EPOLLONESHOT, &completion).IgnoreError();
  }

  std::optional<Event> Next(bool wait) override {
    epoll_event event = {};
    if (epoll_wait(epoll_.get(), &event, 1, wait ? -1 : 0) != 1) return Event();
    const auto* completion = static_cast<const Completion*>(event.data.ptr);
    if (completion == &kShutdown) return std::nullopt;
    return Event{completion == &kPush ? pushed_.load() : completion};
  }

  void Push(const Completion& completion) override {
    pushed_ = &completion;
    eventfd_write(push_.get(), 1);
  }

  void Shutdown() override { eventfd_write(shutdown_.get(), 1); }

 private:
  // Only their addresses matter.
  static inline const Completion kPush;
  static inline const Completion kShutdown;

  absl::Status Control(int operation, int file, uint32_t events, const Completion* completion) {
    epoll_event event = {.events = events, .data = {.ptr = const_cast<Completion*>(completion)}};
    if (epoll_ctl(epoll_.get(), operation, file, &event) == 0) return absl::OkStatus();
    return absl::ErrnoToStatus(errno, "cannot watch a socket");
  }

  const File epoll_{epoll_create1(EPOLL_CLOEXEC)};
  // Neither is ever read. Each write to the first is one event; the second stays ready for all.
  const File push_{eventfd(0, EFD_CLOEXEC)};
  const File shutdown_{eventfd(0, EFD_CLOEXEC)};
  std::atomic<const Completion*> pushed_ = nullptr;
};

}  // namespace mla
