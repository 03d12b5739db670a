#include "kernels/hip/sim/machine.h"

#include <boost/context/fiber.hpp>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/status_macros.h"
#include "kernels/hip/sim/lane.h"
#include "kernels/hip/sim/workgroup.h"

namespace mla::gfx950::model {
namespace {

namespace context = boost::context;

constexpr int kMaxThreads = 512;
// Not a multiple of the page size, so that the lanes' stacks fall in different cache sets.
constexpr size_t kStackBytes = (size_t{128} << 10) + 1280;

// Lends a fiber a stack that the scheduler owns.
struct LentStack {
  context::stack_context allocate() const {
    context::stack_context stack;
    stack.size = kStackBytes;
    stack.sp = base + kStackBytes;
    return stack;
  }
  void deallocate(context::stack_context& /*stack*/) const noexcept {}

  uint8_t* base;
};

thread_local Machine::Scheduler* current_scheduler = nullptr;

}  // namespace

class Machine::Scheduler {
 public:
  Scheduler(const GlobalMemory& memory, Options options)
      : memory_(memory),
        options_(std::move(options)),
        stacks_(std::make_unique_for_overwrite<uint8_t[]>(kMaxThreads * kStackBytes)),
        lanes_(kMaxThreads) {}

  absl::Status RunWorkgroup(const KernelInfo& info, KernelBody body, int workgroup,
                            const void* args) {
    if (options_.run_workgroup) return options_.run_workgroup(memory_, info, workgroup, args);
    current_scheduler = this;
    fault_ = absl::OkStatus();
    for (int thread = 0; thread < info.threads; ++thread) {
      lanes_[thread].thread = thread;
      lanes_[thread].workgroup = workgroup;
      fibers_.emplace_back(std::allocator_arg, LentStack{&stacks_[thread * kStackBytes]},
                           [this, body, args](context::fiber&& caller) {
                             caller_ = std::move(caller);
                             body(args);
                             current_lane->instruction = {Op::kExit};
                             return std::move(caller_);
                           });
    }
    absl::Status status = workgroup_.Run(info, [this](int index) { return RunToBarrier(index); });
    fibers_.clear();  // Unwinds the lanes that a fault left suspended.
    return status;
  }

  // These two run on a lane's fiber.
  void Suspend() {
    context::fiber caller = std::move(caller_).resume();
    caller_ = std::move(caller);
  }

  void CheckAccess(const void* address, size_t bytes, size_t alignment, bool is_read) {
    if (is_read && options_.counters != nullptr) options_.counters->bytes_read += bytes;
    const bool aligned = (reinterpret_cast<uintptr_t>(address) & (alignment - 1)) == 0;
    if (aligned && memory_.Holds(address, bytes)) return;
    fault_ = absl::InternalError(
        absl::StrFormat("thread %d: %s access of %d bytes at %p", current_lane->thread,
                        aligned ? "out-of-range" : "misaligned", bytes, address));
    Suspend();
  }

 private:
  // Or to the kernel's end.
  absl::StatusOr<Instruction> RunToBarrier(int index) {
    const Wave wave(&lanes_[index * kLanes], kLanes);
    const Instruction& instruction = wave[0].instruction;
    for (;;) {
      for (LaneState& lane : wave) {
        current_lane = &lane;
        context::fiber& fiber = fibers_[lane.thread];
        fiber = std::move(fiber).resume();
        if (!fault_.ok()) return fault_;
        if (lane.instruction != instruction) {
          return absl::InternalError(absl::StrCat(
              "divergent collective: thread ", wave[0].thread, " is at ", NameOf(instruction.site),
              " and thread ", lane.thread, " at ", NameOf(lane.instruction.site)));
        }
      }
      MLA_ASSIGN_OR_RETURN(const bool stops, workgroup_.Execute(wave, index));
      if (stops) return instruction;
    }
  }

  const GlobalMemory& memory_;
  const Options options_;
  std::unique_ptr<uint8_t[]> stacks_;
  std::vector<LaneState> lanes_;
  std::vector<context::fiber> fibers_;
  context::fiber caller_;  // The scheduler, while a lane runs.
  Workgroup workgroup_{options_};
  absl::Status fault_;
};

void Issue() { current_scheduler->Suspend(); }

void CheckAccess(const void* address, size_t bytes, size_t alignment, bool is_read) {
  current_scheduler->CheckAccess(address, bytes, alignment, is_read);
}

Machine::Machine(const GlobalMemory& memory, Options options)
    : scheduler_(std::make_unique<Scheduler>(memory, std::move(options))) {}

Machine::~Machine() = default;

absl::Status Machine::Launch(const KernelInfo& info, KernelBody body, int workgroups,
                             const void* args) {
  if (info.threads > kMaxThreads || info.threads % kLanes != 0 || info.lds_bytes > kLdsBytes) {
    return absl::InternalError(absl::StrCat(info.name, ": the model cannot run ", info.threads,
                                            " threads with ", info.lds_bytes, " bytes of LDS"));
  }
  for (int workgroup = 0; workgroup < workgroups; ++workgroup) {
    const absl::Status status = scheduler_->RunWorkgroup(info, body, workgroup, args);
    if (!status.ok()) {
      return absl::InternalError(
          absl::StrCat(info.name, ", workgroup ", workgroup, ", ", status.message()));
    }
  }
  return absl::OkStatus();
}

}  // namespace mla::gfx950::model
