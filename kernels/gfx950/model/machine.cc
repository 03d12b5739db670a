#include "kernels/gfx950/model/machine.h"

#include <boost/context/fiber.hpp>
#include <cstring>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/gfx950/model/instructions.h"
#include "kernels/gfx950/model/lane.h"
#include "kernels/gfx950/model/lds.h"
#include "kernels/status_macros.h"

namespace mla::gfx950::model {
namespace {

namespace context = boost::context;

constexpr int kMaxThreads = 512;
// Not a multiple of the page size, so that the lanes' stacks fall in different cache sets.
constexpr size_t kStackBytes = (size_t{128} << 10) + 1280;
constexpr int kShuffleLdsCycles = 4;  // A guess: a 32-bit write and a 32-bit read.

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

std::string NameOf(Site site) {
  if (site.file == nullptr) return "the kernel's end";
  const char* slash = std::strrchr(site.file, '/');
  return absl::StrCat(slash != nullptr ? slash + 1 : site.file, ":", site.line);
}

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
    current_scheduler = this;
    fault_ = absl::OkStatus();
    lds_.Reset(info.lds_bytes, info.threads / kLanes);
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
    absl::Status status = RunWaves(info.threads / kLanes);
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
  Wave WaveAt(int index) { return Wave(&lanes_[index * kLanes], kLanes); }

  absl::Status RunWaves(int waves) {
    for (;; lds_.NextEpoch()) {
      for (int index = 0; index < waves; ++index) {
        MLA_RETURN_IF_ERROR(RunToBarrier(index));
        const Instruction& reached = WaveAt(index)[0].instruction;
        if (reached != lanes_[0].instruction) {
          return absl::InternalError(absl::StrCat("divergent barrier: wave 0 is at ",
                                                  NameOf(lanes_[0].instruction.site), " and wave ",
                                                  index, " at ", NameOf(reached.site)));
        }
      }
      if (lanes_[0].instruction.op == Op::kExit) return absl::OkStatus();
    }
  }

  // Or to the kernel's end.
  absl::Status RunToBarrier(int index) {
    const Wave wave = WaveAt(index);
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
      if (IsRemoved(instruction)) continue;
      if (options_.counters != nullptr) Count(wave, *options_.counters);
      if (const absl::Status status = Execute(wave, index); !status.ok()) {
        return absl::InternalError(
            absl::StrCat("wave ", index, " at ", NameOf(instruction.site), ": ", status.message()));
      }
      if (instruction.op == Op::kBarrier || instruction.op == Op::kExit) return absl::OkStatus();
    }
  }

  bool IsRemoved(const Instruction& instruction) const {
    return (instruction.op == Op::kBarrier || instruction.op == Op::kWaitForLoads) &&
           !options_.defects.removed_site.empty() &&
           NameOf(instruction.site) == options_.defects.removed_site;
  }

  absl::Status Execute(Wave wave, int index) {
    const Defects& defects = options_.defects;
    const int parameter = wave[0].instruction.parameters[0];
    switch (wave[0].instruction.op) {
      case Op::kUniform:
        for (const LaneState& lane : wave) {
          if (lane.a[0] != wave[0].a[0]) return absl::InternalError("a uniform value differs");
        }
        break;
      case Op::kLdsLoad:
        return lds_.Read(wave, index, parameter);
      case Op::kLdsStore:
        return lds_.Write(wave, index, parameter);
      case Op::kLdsLoadTransposed:
        MLA_RETURN_IF_ERROR(lds_.Read(wave, index, 8));
        Transpose(wave, defects);
        break;
      case Op::kLoadToLds:
        return lds_.StartLoad(wave, index, parameter);
      case Op::kWaitForLoads:
        lds_.LandLoads(index, parameter + defects.loose_waits);
        break;
      case Op::kShuffle:
        ShuffleLanes(wave, defects);
        break;
      case Op::kSwap:
        SwapLanes(wave);
        break;
      case Op::kDpp:
        MoveWithinQuarters(wave);
        break;
      case Op::kMfma:
        MultiplyMatrices(wave, defects);
        break;
      case Op::kExit:
        if (lds_.HasLoadsInFlight(index)) return absl::InternalError("loads are still in flight");
        break;
      case Op::kBarrier:
        break;
    }
    return absl::OkStatus();
  }

  static void Count(Wave wave, Counters& counters) {
    const Instruction& instruction = wave[0].instruction;
    const Op op = instruction.op;
    const bool lds = op == Op::kLdsLoad || op == Op::kLdsStore || op == Op::kLdsLoadTransposed;
    counters.lds_instructions += lds;
    counters.mfma_instructions += op == Op::kMfma;
    if (lds || op == Op::kLoadToLds) {
      const LdsCycles cycles = CountLdsCycles(wave);
      counters.lds_cycles += cycles.total;
      counters.lds_conflict_cycles += cycles.conflicts;
    }
    if (op == Op::kLoadToLds) {
      std::set<const uint8_t*> sources;
      for (const LaneState& lane : wave) {
        if (lane.active) sources.insert(lane.source);
      }
      counters.bytes_read += sources.size() * instruction.parameters[0];
    }
    if (op == Op::kShuffle) counters.lds_cycles += kShuffleLdsCycles;
    if (op == Op::kWaitForLoads) counters.waits.insert(NameOf(instruction.site));
    if (op == Op::kBarrier) counters.barriers.insert(NameOf(instruction.site));
  }

  const GlobalMemory& memory_;
  const Options options_;
  std::unique_ptr<uint8_t[]> stacks_;
  std::vector<LaneState> lanes_;
  std::vector<context::fiber> fibers_;
  context::fiber caller_;  // The scheduler, while a lane runs.
  Lds lds_;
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
