// mla-server, with a gate before its real device so that tests can stall or fail its steps. The
// file named by $MLA_TEST_GATE holds one of these; anything else lets steps through.
//
//   hold    no step is reported as finished
//   block   the engine's thread stays inside the device for ever
//   fail    every call of the device fails
//   Attend  that call of the device fails, and likewise any other by its name
#include <cstdlib>
#include <fstream>
#include <string>

#include "server/serve.h"
#include "tests/support/faulty_device.h"

namespace mla {
namespace {

std::string GateState() {
  const char* gate = std::getenv("MLA_TEST_GATE");
  std::string state;
  if (gate != nullptr) std::ifstream(gate) >> state;
  return state;
}

absl::Status PassGate(std::string_view call) {
  const std::string state = GateState();
  if (state == "block") std::this_thread::sleep_for(std::chrono::hours(1));
  return state == "fail" || state == call ? absl::InternalError("injected fault")
                                          : absl::OkStatus();
}

std::unique_ptr<Device> AddGate(std::unique_ptr<Device> real) {
  return std::make_unique<FaultyDevice>(
      std::move(real), DeviceFaults{PassGate, [] { return GateState() == "hold"; }});
}

}  // namespace
}  // namespace mla

int main(int argc, char** argv) { return mla::ServerMain(argc, argv, mla::AddGate); }
