// A fixture with a real mla-server.
#pragma once

#include <sys/wait.h>

#include <csignal>
#include <memory>
#include <optional>

#include "mla/client.h"
#include "tests/client/relay.h"
#include "tests/client/workspace.h"
#include "tests/support/server_process.h"

namespace mla {

// Every test must leave all of the server's pages free.
class Served : public Workspace {
 protected:
  virtual std::vector<std::string> ServerFlags() const { return {}; }

  void SetUp() override {
    Workspace::SetUp();
    StartServer();
  }

  // Kills the one before, if there is one.
  void StartServer() {
    server_.reset();
    std::vector<std::string> flags = ServerFlags();
    flags.insert(flags.end(), {"--kv-format=bf16", "--cache-bytes=16MiB"});
    auto server = ServerProcess::Start(flags);
    ASSERT_TRUE(server.ok()) << server.status();
    server_ = *std::move(server);
    client_ = Client::Connect(server_->address()).value();
  }

  void SaveCache() const {
    v1::SaveCacheRequest request;
    ASSERT_TRUE(Eventually([&] {
      const v1::SaveCacheResponse save = client_->SaveCache(request).value();
      request.set_save(save.save());
      EXPECT_EQ(save.error(), "");
      return save.done();
    }));
  }

  // Until it is sent SIGCONT.
  void FreezeServer() {
    server_->Signal(SIGSTOP);
    siginfo_t stopped;
    ASSERT_EQ(waitid(P_PID, server_->pid(), &stopped, WSTOPPED), 0);
  }

  void TearDown() override {
    if (client_) {
      const v1::GetInfoResponse info = client_->GetInfo().value();
      EXPECT_EQ(info.free_pages(), info.total_pages());
    }
    Workspace::TearDown();
  }

  std::unique_ptr<ServerProcess> server_;
  std::optional<Client> client_;
};

}  // namespace mla
