// mla-server, with a gate on the real backend's Poll so that tests can stall or fail its steps.
// The file named by $MLA_TEST_GATE holds "hold" or "fail"; anything else lets steps through.
#include <cstdlib>
#include <fstream>
#include <string>

#include "kernels/status_macros.h"
#include "server/serve.h"

namespace mla {
namespace {

class GatedBackend final : public Backend {
 public:
  GatedBackend(std::unique_ptr<Backend> real, std::string gate)
      : real_(std::move(real)), gate_(std::move(gate)) {}

  const DeviceInfo& info() const override { return real_->info(); }
  absl::StatusOr<Buffer> Pin(std::span<uint8_t> memory) override { return real_->Pin(memory); }
  void Prefetch(std::span<const uint8_t> queries) override { real_->Prefetch(queries); }
  absl::Status Submit(const Step& step) override { return real_->Submit(step); }

  absl::StatusOr<std::optional<StepTimes>> Poll() override {
    std::string state;
    std::ifstream(gate_) >> state;
    if (state == "fail") return absl::InternalError("injected fault");
    if (state == "hold") return std::nullopt;
    return real_->Poll();
  }

 private:
  const std::unique_ptr<Backend> real_;
  const std::string gate_;
};

absl::StatusOr<std::unique_ptr<Backend>> StartGatedBackend(const Flags& flags,
                                                           const BackendOptions& layout) {
  const char* gate = std::getenv("MLA_TEST_GATE");
  if (gate == nullptr) return absl::InvalidArgumentError("MLA_TEST_GATE is not set");
  MLA_ASSIGN_OR_RETURN(std::unique_ptr<Backend> real, StartBackend(flags, layout));
  return std::make_unique<GatedBackend>(std::move(real), gate);
}

}  // namespace
}  // namespace mla

int main(int argc, char** argv) { return mla::ServerMain(argc, argv, mla::StartGatedBackend); }
