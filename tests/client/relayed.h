// A fixture for mla::Decoder with a Relay before the server.
#pragma once

#include <future>

#include "tests/client/decoding.h"

namespace mla {

class Relayed : public Decoding {
 protected:
  void SetUp() override {
    Decoding::SetUp();
    std::filesystem::create_symlink("server.shm", "relay.shm");
    relay_.emplace(client_.value(), Socket("relay"));
  }

  void TearDown() override {
    relay_.reset();
    Decoding::TearDown();
  }

  Decoder Patient() const { return Open(relay_->address()); }
  Decoder WithoutRetries() const { return Open(relay_->address(), 0); }

  void ForEachRelease(const std::function<void()>& test) {
    for (const bool first_release : {false, true}) {
      SCOPED_TRACE(first_release ? "the first release" : "the current server");
      relay_->imitates_first_release = first_release;
      late_.clear();
      test();
    }
  }

  void LoseReply(const char* method, int skipped = 0) {
    const auto lose = [](const Relay::Delivery& deliver) {
      EXPECT_EQ(deliver(), absl::OkStatus());
      return absl::UnavailableError("the reply is lost");
    };
    relay_->Inject(method, lose, skipped);
  }

  // The call fails for its caller, and waits in `late_` to be delivered.
  void Delay(const char* method, int skipped = 0) {
    const auto delay = [this](const Relay::Delivery& deliver) {
      late_.push_back(deliver);
      return absl::DeadlineExceededError("the call is delayed");
    };
    relay_->Inject(method, delay, skipped);
  }

  // The server is killed with SIGKILL when it has run the call. The test's own thread starts the
  // next, which would not outlive another.
  void KillDuring(const char* method, int skipped, const std::function<void()>& caller) {
    std::promise<void> killed;
    const auto kill = [&](const Relay::Delivery& deliver) {
      EXPECT_EQ(deliver(), absl::OkStatus());
      server_.reset();
      killed.set_value();
      return absl::UnavailableError("the server is dead");
    };
    relay_->Inject(method, kill, skipped);
    const std::jthread thread(caller);
    ASSERT_EQ(killed.get_future().wait_for(std::chrono::minutes(1)), std::future_status::ready);
    StartServer();
  }

  std::optional<Relay> relay_;
  std::vector<Relay::Delivery> late_;
};

}  // namespace mla
