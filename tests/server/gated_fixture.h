// A server whose steps the test can hold at a gate, or fail.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "tests/server/wire_fixture.h"

namespace mla {

using Pending = std::future<Reply<v1::DecodeResponse>>;

class Gated : public WireTest {
 protected:
  void TearDown() override { std::filesystem::remove(gate_); }

  void SetGate(const char* state) {
    std::ofstream(gate_ + ".new") << state;
    std::filesystem::rename(gate_ + ".new", gate_);
  }

  void StartGated(const std::vector<std::string>& flags = {}) {
    setenv("MLA_TEST_GATE", gate_.c_str(), 1);
    Start(flags, "mla-gated-server");
  }

  // Returns once the call that `send` makes is in the queue, behind those before it. It is charged
  // to mla_queue_bytes a moment sooner, when it could still be refused or passed.
  void AwaitAccepted(const std::function<void()>& send) {
    const double before = Metric("mla_calls_accepted_total");
    send();
    EXPECT_TRUE(Eventually([&] { return Metric("mla_calls_accepted_total") > before; }));
  }

  Pending Enqueue(const v1::DecodeRequest& request, grpc::ClientContext* context = nullptr) {
    Pending pending;
    AwaitAccepted([&] { pending = DecodeLater(request, context); });
    return pending;
  }

  // Stalls the device with a call that writes 1 to "a".
  Pending Stall() {
    SetGate("hold");
    return Enqueue(MeanRequest({{"a", 1, {1}}}));
  }

  const std::string gate_ = absl::StrCat(::testing::TempDir(), "mla-", getpid(), ".gate");
};

}  // namespace mla
