// Runs the compiled kernels from their disassembly, to see what the model of the source cannot: the
// compiler's order, its waits, and the inline assembly.
//
// LDS, barriers and the instructions that combine lanes are the model's own, so the same races are
// rejected. Every memory instruction finishes as late as the waits allow, and to touch its result
// sooner is a fault. Of the idle cycles that the hardware needs between instructions, only those
// that concern our assembly are checked.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "kernels/hip/sim/options.h"
#include "tests/gfx950/interpreter/arithmetic.h"
#include "tests/gfx950/interpreter/listing.h"
#include "tests/gfx950/interpreter/timing.h"

namespace mla::gfx950::compiled {

class Interpreter {
 public:
  explicit Interpreter(Listing listing);

  // The same options, with kernels run by this interpreter, which must outlive them.
  model::Options Drive(model::Options options);

  const Listing& listing() const { return listing_; }
  // The kernel's opcodes that would fault because the interpreter lacks them.
  std::set<std::string> UnknownOpcodes(const std::string& kernel) const;

  // What each wave of the latest workgroup executed, if the device has counters.
  std::vector<Trace> traces;

 private:
  class Wave;

  struct Decoded {
    absl::Status (Wave::*execute)(const Line&) = nullptr;
    std::optional<Arithmetic> arithmetic;
  };

  Listing listing_;
  std::vector<Decoded> decoded_;  // For each line.
};

}  // namespace mla::gfx950::compiled
