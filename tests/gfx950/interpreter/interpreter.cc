#include "tests/gfx950/interpreter/interpreter.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/hip/sim/workgroup.h"
#include "tests/gfx950/interpreter/registers.h"

namespace mla::gfx950::compiled {
namespace {

using model::LaneState;
using model::Op;

constexpr int kProductSlots = 13;  // From the longest matrix instruction until its result is there.

// What a memory instruction moves for each lane, by the end of its name.
int BytesOf(const std::string& opcode) {
  static const std::map<std::string, int> sizes = {
      {"byte", 1},    {"ubyte", 1},    {"b8", 1},       {"u8", 1},       {"short", 2},
      {"ushort", 2},  {"b16", 2},      {"u16", 2},      {"dword", 4},    {"b32", 4},
      {"dwordx2", 8}, {"b64", 8},      {"dwordx3", 12}, {"dwordx4", 16}, {"b128", 16},
      {"u32", 4},     {"dwordx8", 32}, {"dwordx16", 64}};
  const auto found = sizes.find(opcode.substr(opcode.rfind('_') + 1));
  return found != sizes.end() ? found->second : 0;
}

uint8_t* Pointer(uint64_t address) { return std::bit_cast<uint8_t*>(address); }

}  // namespace

class Interpreter::Wave {
 public:
  struct Launch {
    Interpreter& interpreter;
    const model::GlobalMemory& memory;
    model::Counters* counters;
    model::Workgroup workgroup;
    std::vector<uint8_t> arguments;
  };

  Wave(Launch& launch, size_t entry, int workgroup, int index)
      : launch_(launch), lines_(launch.interpreter.listing_.lines), next_(entry), index_(index) {
    registers_.Write({Operand::kScalar, 0, 2}, std::bit_cast<uint64_t>(launch.arguments.data()));
    registers_.Scalar(2) = workgroup;
    for (int l = 0; l < kLanes; ++l) registers_.Vector(0, l) = index * kLanes + l;
  }

  static Decoded Decode(const Line& line) {
    static const std::pair<const char*, decltype(Decoded::execute)> by_prefix[] = {
        {"s_nop", &Wave::Idle},           {"s_waitcnt", &Wave::Wait},
        {"s_barrier", &Wave::Meet},       {"s_endpgm", &Wave::Meet},
        {"s_branch", &Wave::Branch},      {"s_cbranch_", &Wave::Branch},
        {"s_load_", &Wave::LoadScalars},  {"global_load_lds_", &Wave::LoadToLds},
        {"global_load_", &Wave::Load},    {"global_store_", &Wave::Store},
        {"ds_read_", &Wave::ReadLds},     {"ds_write_", &Wave::WriteLds},
        {"ds_add_u32", &Wave::WriteLds},  {"ds_bpermute_", &Wave::Shuffle},
        {"v_permlane", &Wave::Swap},      {"v_mfma_", &Wave::Multiply},
        {"v_readlane_", &Wave::ReadLane}, {"v_readfirstlane_", &Wave::ReadLane}};
    const std::string& opcode = line.opcode;
    const bool scalar = opcode.starts_with("s_");
    if (!scalar && !opcode.starts_with("v_") && BytesOf(opcode) == 0) return {};
    for (const auto& [prefix, execute] : by_prefix) {
      if (opcode.starts_with(prefix)) return {execute};
    }
    auto arithmetic = FindArithmetic(line.Modifier("clamp") != 0 ? opcode + " clamp" : opcode);
    if (!arithmetic || line.Modifier("UNUSED_PRESERVE") != 0) return {};
    return {scalar                        ? &Wave::ComputeScalar
            : opcode.starts_with("v_pk_") ? &Wave::ComputeHalves
                                          : &Wave::ComputeLanes,
            std::move(arithmetic)};
  }

  // Or to the kernel's end.
  absl::StatusOr<model::Instruction> RunToBarrier() {
    for (stopped_ = false; !stopped_;) {
      current_ = next_++;
      ++since_product_;
      const Line& line = lines_[current_];
      if (decoded().execute == nullptr) return Fault("the interpreter lacks this instruction");
      if (TouchesResultInFlight(line)) return Fault("a register is used before its wait");
      const model::Counters* counters = launch_.counters;
      const int64_t before = counters != nullptr ? counters->lds_cycles : 0;
      MLA_RETURN_IF_ERROR((this->*decoded().execute)(line));
      if (counters == nullptr) continue;
      launch_.interpreter.traces[index_].push_back(
          {&line, static_cast<int>(counters->lds_cycles - before)});
    }
    return lanes_[0].instruction;
  }

 private:
  const Decoded& decoded() const { return launch_.interpreter.decoded_[current_]; }
  Site site() const { return {launch_.interpreter.listing_.file.c_str(), lines_[current_].number}; }

  absl::Status Fault(const char* what) const {
    return absl::InternalError(absl::StrCat("wave ", index_, " at ", model::NameOf(site()), ", ",
                                            lines_[current_].opcode, ": ", what));
  }

  // Loads behind one counter finish in order, so one may overwrite another's result.
  bool TouchesResultInFlight(const Line& line) const {
    const auto execute = decoded().execute;
    for (const Operand& operand : line.operands) {
      const bool result = &operand == line.operands.data();
      if (scalar_loads_.Writes(operand) ||
          (vector_memory_.Writes(operand) && !(result && execute == &Wave::Load)) ||
          (lds_.Writes(operand) &&
           !(result && (execute == &Wave::ReadLds || execute == &Wave::Shuffle)))) {
        return true;
      }
    }
    return false;
  }

  template <typename Body>
  void ForActiveLanes(Body body) {
    for (uint64_t left = registers_.exec(); left != 0; left &= left - 1) {
      body(std::countr_zero(left));
    }
  }

  // Arithmetic.

  absl::Status ComputeScalar(const Line& line) {
    const bool compares = line.opcode.starts_with("s_cmp") || line.opcode.starts_with("s_bitcmp");
    const bool saves = line.opcode.ends_with("saveexec_b64");
    const bool reads_scc = line.opcode.starts_with("s_cselect") || line.opcode == "s_addc_u32" ||
                           line.opcode == "s_subb_u32";
    if (reads_scc && !registers_.scc) return Fault("the condition code is not modelled here");
    Inputs inputs = {{0, registers_.exec(), registers_.scc.value_or(false)}};
    for (int i = 0; const Operand& source : std::span(line.operands).subspan(compares ? 0 : 1)) {
      inputs.sources[i++] = registers_.Read(source);
    }
    const uint64_t result = decoded().arithmetic->compute(inputs);
    if (!compares) registers_.Write(line.operands[0], saves ? inputs.sources[1] : result);
    if (saves) registers_.Write({Operand::kScalar, kExec, 2}, result);
    const Scc scc = decoded().arithmetic->scc;
    const uint64_t kept = line.opcode.ends_with("64") ? result : result & UINT32_MAX;
    if (scc == Scc::kNonZero) registers_.scc = kept != 0;
    if (scc == Scc::kCarry) registers_.scc = (result >> 32 & 1) != 0;
    if (scc == Scc::kNotModelled) registers_.scc.reset();
    return absl::OkStatus();
  }

  absl::Status ComputeLanes(const Line& line) {
    const std::vector<Operand>& operands = line.operands;
    const bool compares = operands[0].kind == Operand::kScalar;
    const bool carries = line.opcode.find("_co_") != std::string::npos;
    // These have a mask as a second result, which our kernels do not use.
    const bool flags = line.opcode == "v_div_scale_f32" || line.opcode == "v_mad_u64_u32" ||
                       line.opcode == "v_mad_i64_i32";
    const auto sources = std::span(operands).subspan(carries || flags ? 2 : 1);
    Inputs inputs = {.control = line.Modifier("bitop3", line.Modifier("op_sel"))};
    uint64_t mask = 0;
    ForActiveLanes([&](int lane) {
      for (size_t i = 0; i < sources.size(); ++i) {
        inputs.sources[i] = registers_.Read(sources[i], lane);
      }
      inputs.old = registers_.Word(operands[0], lane);
      inputs.lane = lane;
      const uint64_t result = decoded().arithmetic->compute(inputs);
      mask |= (result >> (compares ? 0 : 32) & 1) << lane;
      if (!compares) registers_.Write(operands[0], result, lane);
    });
    if (compares) registers_.Write(operands[0], mask);
    if (carries || flags) registers_.Write(operands[1], carries ? mask : 0);
    return absl::OkStatus();
  }

  absl::Status ComputeHalves(const Line& line) {
    const int bits = line.opcode.ends_with("16") ? 16 : 32;
    const bool moves =
        line.opcode == "v_pk_mov_b32";  // Its high half comes from the second source.
    const int picks[] = {line.Modifier("op_sel"),
                         moves ? line.Modifier("op_sel") : line.Modifier("op_sel_hi", 7)};
    const int negations[] = {line.Modifier("neg_lo"), line.Modifier("neg_hi")};
    ForActiveLanes([&](int lane) {
      uint64_t result = 0;
      for (int half = 0; half < 2; ++half) {
        Inputs inputs = {};
        for (size_t i = 0; i + 1 < line.operands.size(); ++i) {
          const uint64_t both = registers_.Read(line.operands[i + 1], lane);
          inputs.sources[i] = both >> (picks[half] >> i & 1) * bits ^
                              static_cast<uint32_t>(negations[half] >> i & 1) << (bits - 1);
        }
        if (moves) inputs.sources[0] = inputs.sources[half] & UINT32_MAX;
        result |= decoded().arithmetic->compute(inputs) << half * bits;
      }
      registers_.Write(line.operands[0], result, lane);
    });
    return absl::OkStatus();
  }

  absl::Status ReadLane(const Line& line) {
    const int lane = line.operands.size() > 2 ? registers_.Read(line.operands[2])
                                              : std::countr_zero(registers_.exec());
    registers_.Write(line.operands[0], registers_.Read(line.operands[1], lane % kLanes));
    return absl::OkStatus();
  }

  // Control.

  absl::Status Idle(const Line& /*line*/) { return absl::OkStatus(); }

  absl::Status Branch(const Line& line) {
    const std::string& opcode = line.opcode;
    if (opcode.starts_with("s_cbranch_scc")) {
      if (!registers_.scc) return Fault("the condition code is not modelled here");
      if (*registers_.scc != opcode.ends_with('1')) return absl::OkStatus();
    } else if (opcode != "s_branch") {
      const int mask = opcode.starts_with("s_cbranch_vcc") ? kVcc : kExec;
      const bool nonzero = registers_.Read({Operand::kScalar, mask, 2}) != 0;
      if (nonzero != opcode.ends_with("nz")) return absl::OkStatus();
    }
    const uint64_t target = line.address + 4 + 4 * static_cast<int16_t>(line.operands[0].constant);
    next_ = std::ranges::lower_bound(lines_, target, {}, &Line::address) - lines_.begin();
    return absl::OkStatus();
  }

  absl::Status Wait(const Line& line) {
    const size_t lgkm = line.Modifier("lgkmcnt", -1);
    lds_.FinishAllBut(lgkm);
    if (lgkm == 0) MLA_RETURN_IF_ERROR(Issue(Op::kWaitForReads));
    if (lgkm == 0) scalar_loads_.FinishAllBut(0);  // They finish in any order.
    const int before = vector_memory_.loads_to_lds();
    vector_memory_.FinishAllBut(line.Modifier("vmcnt", -1));
    if (vector_memory_.loads_to_lds() == before) return absl::OkStatus();
    return Issue(Op::kWaitForLoads, {vector_memory_.loads_to_lds()});
  }

  absl::Status Meet(const Line& line) {
    if (line.opcode == "s_endpgm") return Issue(Op::kExit);
    return lds_.empty() ? Issue(Op::kBarrier) : Fault("LDS accesses are in flight");
  }

  // Global memory.

  // Calls `body(lane, address)`. The base is a scalar pair or off, and is the last operand.
  template <typename Body>
  absl::Status ForAddresses(const Line& line, const Operand& address, int alignment, Body body) {
    const int bytes = BytesOf(line.opcode);
    const uint64_t base = registers_.Read(line.operands.back()) + line.Modifier("offset");
    const int checked = decoded().execute == &Wave::LoadToLds ? model::CheckedBytes(bytes) : bytes;
    bool valid = true;
    ForActiveLanes([&](int lane) {
      const uint64_t at = base + registers_.Read(address, lane);
      valid = valid && at % std::min(bytes, alignment) == 0 &&
              launch_.memory.Holds(Pointer(at), checked);
      if (valid) body(lane, Pointer(at), bytes);
    });
    return valid ? absl::OkStatus() : Fault("out-of-range or misaligned access");
  }

  absl::Status LoadScalars(const Line& line) {
    const uint8_t* from = Pointer(registers_.Read(line.operands[1]) +
                                  registers_.Read(line.operands[2]) + line.Modifier("offset"));
    const int bytes = BytesOf(line.opcode);
    const std::vector<uint8_t>& arguments = launch_.arguments;
    const bool argument = from >= arguments.data() && from + bytes <= &arguments.back() + 1;
    if (!argument && !launch_.memory.Holds(from, bytes)) return Fault("out-of-range access");
    std::memcpy(&registers_.Scalar(line.operands[0].index), from, bytes);
    scalar_loads_.Start(line.operands[0]);
    return absl::OkStatus();
  }

  absl::Status Load(const Line& line) {
    vector_memory_.Start(line.operands[0]);
    return ForAddresses(line, line.operands[1], 4, [&](int lane, const uint8_t* from, int bytes) {
      Regs<4> words = {};
      std::memcpy(&words, from, bytes);
      Scatter(line.operands[0], lane, words.items);
      if (launch_.counters != nullptr) launch_.counters->bytes_read += bytes;
    });
  }

  absl::Status Store(const Line& line) {
    vector_memory_.Start({});
    return ForAddresses(line, line.operands[0], 4, [&](int lane, uint8_t* to, int bytes) {
      Regs<4> words;
      Gather(line.operands[1], lane, words.items);
      std::memcpy(to, &words, bytes);
    });
  }

  absl::Status LoadToLds(const Line& line) {
    const std::vector<Operand>& before = lines_[current_ - 1].operands;
    if (!before.empty() && before[0].kind == Operand::kScalar && before[0].index == kM0) {
      return Fault("m0 was written with no idle cycle");
    }
    // The compiler does not know that our assembly writes a register, which might be a product's.
    if (lines_[current_ - 1].opcode.starts_with("v_accvgpr_read") &&
        since_product_ < kProductSlots) {
      return Fault("a register was written too soon after a matrix instruction");
    }
    for (LaneState& lane : lanes_) lane.lds = registers_.Scalar(kM0) + line.Modifier("offset");
    MLA_RETURN_IF_ERROR(ForAddresses(
        line, line.operands[0], kChunkBytes,
        [&](int lane, const uint8_t* from, int /*bytes*/) { lanes_[lane].source = from; }));
    vector_memory_.Start({}, /*to_lds=*/true);
    return Issue(Op::kLoadToLds, {BytesOf(line.opcode)});
  }

  // The instructions that the model executes.

  void Gather(const Operand& operand, int lane, uint32_t* words, int count = 0) {
    for (int i = 0; i < std::max(operand.count, count); ++i) {
      words[i] = registers_.Word(operand, lane, i);
    }
  }

  void Scatter(const Operand& operand, int lane, const uint32_t* words) {
    for (int i = 0; i < operand.count; ++i) registers_.Vector(operand.index + i, lane) = words[i];
  }

  absl::Status Issue(Op op, std::array<int, 3> parameters = {}, const Operand& result = {}) {
    const uint64_t exec = registers_.exec();
    if (exec != kAllLanes && (op == Op::kMfma || op == Op::kSwap || op == Op::kLdsLoadTransposed)) {
      return Fault("divergent collective");
    }
    lanes_[0].instruction = {op, site(), parameters};
    for (int l = 0; l < kLanes; ++l) lanes_[l].active = (exec >> l & 1) != 0;
    MLA_ASSIGN_OR_RETURN(stopped_, launch_.workgroup.Execute(lanes_, index_));
    if (result.kind == Operand::kVector) {
      ForActiveLanes([&](int lane) { Scatter(result, lane, lanes_[lane].c.items); });
    }
    return absl::OkStatus();
  }

  absl::Status ReadLds(const Line& line) {
    const int offset = line.Modifier("offset");
    for (int l = 0; l < kLanes; ++l) {
      lanes_[l].lds = registers_.Word(line.operands[1], l) + offset;
      lanes_[l].c[0] = 0;
    }
    lds_.Start(line.operands[0]);
    const size_t transposes = line.opcode.find("_tr_b");
    return transposes == std::string::npos
               ? Issue(Op::kLdsLoad, {BytesOf(line.opcode)}, line.operands[0])
               : Issue(Op::kLdsLoadTransposed, {std::stoi(line.opcode.substr(transposes + 5))},
                       line.operands[0]);
  }

  absl::Status WriteLds(const Line& line) {
    const int offset = line.Modifier("offset");
    for (int l = 0; l < kLanes; ++l) {
      lanes_[l].lds = registers_.Word(line.operands[0], l) + offset;
      Gather(line.operands[1], l, lanes_[l].a.items);
    }
    lds_.Start({});
    return Issue(line.opcode == "ds_add_u32" ? Op::kLdsAdd : Op::kLdsStore, {BytesOf(line.opcode)});
  }

  absl::Status Shuffle(const Line& line) {
    const int offset = line.Modifier("offset");
    for (LaneState& lane : lanes_) lane.a[0] = 0;
    ForActiveLanes([&](int l) {
      lanes_[l].b[0] = registers_.Word(line.operands[1], l) + offset;
      lanes_[l].a[0] = registers_.Word(line.operands[2], l);
    });
    lds_.Start(line.operands[0]);
    return Issue(Op::kShuffle, {}, line.operands[0]);
  }

  absl::Status Swap(const Line& line) {
    for (int l = 0; l < kLanes; ++l) {
      Gather(line.operands[0], l, lanes_[l].a.items);
      Gather(line.operands[1], l, lanes_[l].b.items);
    }
    MLA_RETURN_IF_ERROR(
        Issue(Op::kSwap, {line.opcode.starts_with("v_permlane16") ? 16 : 32}, line.operands[0]));
    for (int l = 0; l < kLanes; ++l) Scatter(line.operands[1], l, &lanes_[l].c[1]);
    return absl::OkStatus();
  }

  absl::Status Multiply(const Line& line) {
    since_product_ = 0;
    const std::vector<Operand>& operands = line.operands;
    const int low = line.Modifier("op_sel");
    const int high = line.Modifier("op_sel_hi");
    const auto scale = [&](int side, int lane) -> uint8_t {
      const int byte = (low >> side & 1) + 2 * (high >> side & 1);
      return operands.size() > 4 ? registers_.Word(operands[4 + side], lane) >> 8 * byte : 127;
    };
    for (int l = 0; l < kLanes; ++l) {
      Gather(operands[1], l, lanes_[l].a.items);
      Gather(operands[2], l, lanes_[l].b.items);
      Gather(operands[3], l, lanes_[l].c.items, operands[0].count);
      lanes_[l].scale_a = scale(0, l);
      lanes_[l].scale_b = scale(1, l);
    }
    const size_t depth = line.opcode.rfind('x') + 1;  // As in 16x16x32.
    const int format = line.opcode.ends_with("_bf16")  ? model::kBf16Elements
                       : line.opcode.ends_with("_f16") ? model::kF16Elements
                                                       : kE4m3;
    return Issue(Op::kMfma,
                 {std::stoi(line.opcode.substr(depth)), line.Modifier("cbsz", format),
                  line.Modifier("blgp", format)},
                 operands[0]);
  }

  Launch& launch_;
  const std::vector<Line>& lines_;
  size_t current_ = 0;
  size_t next_;
  int index_;
  bool stopped_ = false;
  int64_t since_product_ = kProductSlots;  // Instructions.
  Registers registers_;
  InFlight vector_memory_;
  InFlight lds_;
  InFlight scalar_loads_;
  std::array<LaneState, kLanes> lanes_ = {};
};

Interpreter::Interpreter(Listing listing) : listing_(std::move(listing)) {
  for (const Line& line : listing_.lines) decoded_.push_back(Wave::Decode(line));
}

model::Options Interpreter::Drive(model::Options options) {
  options.run_workgroup = [this, options](const model::GlobalMemory& memory, const KernelInfo& info,
                                          int workgroup, const void* args) {
    const auto* first = static_cast<const uint8_t*>(args);
    Wave::Launch launch = {*this, memory, options.counters, model::Workgroup(options),
                           std::vector(first, first + info.argument_bytes)};
    launch.arguments.resize((info.argument_bytes + 15) / 16 * 16);  // As the compiler may assume.
    traces.assign(info.threads / kLanes, {});
    std::vector<Wave> waves;
    waves.reserve(info.threads / kLanes);
    for (int index = 0; index < info.threads / kLanes; ++index) {
      waves.emplace_back(launch, listing_.kernels.at(info.name).begin, workgroup, index);
    }
    return launch.workgroup.Run(info, [&](int index) { return waves[index].RunToBarrier(); });
  };
  return options;
}

std::set<std::string> Interpreter::UnknownOpcodes(const std::string& kernel) const {
  const KernelCode& code = listing_.kernels.at(kernel);
  std::set<std::string> unknown;
  for (size_t i = code.begin; i < code.end; ++i) {
    if (decoded_[i].execute == nullptr) unknown.insert(listing_.lines[i].opcode);
  }
  return unknown;
}

}  // namespace mla::gfx950::compiled
