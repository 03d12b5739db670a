// What the gfx950 tests share: devices on the model and on the interpreter, and problems for them.
#pragma once

#include <gmock/gmock.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/hip/gfx950/code_object.h"
#include "kernels/hip/gfx950/gfx950_device.h"
#include "kernels/hip/sim/runtime.h"
#include "kernels/rows/judge.h"
#include "tests/gfx950/interpreter/interpreter.h"
#include "tests/kernels/problem.h"

namespace mla::gfx950 {

using hip::HipApi;
using hip::LoadHip;
using ::testing::HasSubstr;

inline std::string MessageOf(const absl::Status& status) { return std::string(status.message()); }

// With one CU, so that one worker goes through all of a problem's splits.
inline std::unique_ptr<Gfx950Device> OpenModel(model::Options options = {},
                                               const std::string& kernels = "") {
  options.compute_units = 1;
  return Gfx950Device::Create(model::SimulateHip(options), "gfx950-sim", kernels).value();
}

inline const char* NameOf(Shape shape) { return InfoOf(KernelFor(shape)).name; }

// Each layout that has kernels, once.
inline std::vector<RowLayout> AllLayouts() {
  std::vector<RowLayout> layouts;
  for (const RowShape shape : kRowShapes) {
    for (const RowLayout& rows : kRowLayouts) {
      if (HasShape(rows.format, shape)) layouts.push_back(PackedLayout(rows.format, shape));
    }
  }
  return layouts;
}

// Items of these lengths, unsplit, with the most queries that select the kernel.
inline test::Problem ProblemFor(Shape shape, const std::vector<int>& lengths) {
  test::Problem problem = {.format = shape.rows.format,
                           .heads = shape.group_queries,
                           .softmax_scale = 1.0f / 24,
                           .precision = shape.precision,
                           .shape = shape.rows,
                           .fixed_splits = 1};
  for (const int length : lengths) {
    problem.items.push_back(
        test::NormalItem(shape.rows.format, length, problem.heads, 1, length, shape.rows));
  }
  return shape.f16() ? test::InFloat16(problem) : problem;
}

// Reaches every wait and barrier: the ring wraps and drains, and a second split reuses it.
inline test::Problem RingProblem(Shape shape) {
  return ProblemFor(shape, {(shape.stages() + 2) * shape.tile_rows() - 5, shape.tile_rows() + 1});
}

// The device's fault, or DATA_LOSS for an answer beyond its precision's bound.
inline absl::Status Attempt(Device& device, const test::Problem& problem) {
  const absl::StatusOr<reference::Answer> actual = test::Solve(device, problem);
  if (!actual.ok()) return actual.status();
  const absl::Status verdict =
      reference::Judge(*actual, test::Expected(problem), problem.precision, problem.shape);
  return verdict.ok() ? verdict : absl::DataLossError(verdict.message());
}

inline compiled::Listing ReadCodeObject() {
  return compiled::ReadListing(MLA_CODE_OBJECT_STEM ".s", MLA_CODE_OBJECT_STEM ".notes");
}

// Runs the code object. The interpreter must know all that Debian's clang 22 emits for the kernels
// that serve; another compiler's instruction that it lacks is a skip.
class Compiled : public ::testing::Test {
 protected:
  void SetUp() override {
    const std::string_view image(reinterpret_cast<const char*>(CodeObject().data()),
                                 CodeObject().size());
    for (const KernelInfo& info : kKernels) {
      const std::set<std::string> unknown = interpreter_.UnknownOpcodes(info.name);
      const std::string_view name = info.name;
      const bool indexes = name.ends_with("_ScoreKeys") || name.ends_with("_KeepBest");
      const bool runs = indexes || (name != "mla_probe" && !name.starts_with("mla_portable_"));
      if (unknown.empty() || !runs) continue;
      const std::string problem = "the interpreter lacks " + ::testing::PrintToString(unknown);
      ASSERT_EQ(image.find("Debian clang version 22."), image.npos) << problem;
      GTEST_SKIP() << problem;
    }
  }

  std::unique_ptr<Gfx950Device> Open(const model::Options& options = {},
                                     const std::string& kernels = "") {
    return OpenModel(interpreter_.Drive(options), kernels);
  }

  // Launches of `kernel` do nothing.
  std::unique_ptr<Gfx950Device> OpenWithout(Kernel kernel) {
    model::Options options = interpreter_.Drive({});
    options.run_workgroup = [kernel, run = options.run_workgroup](
                                auto& memory, const KernelInfo& info, int index, const void* args) {
      const bool spoilt = info.name == std::string(InfoOf(kernel).name);
      return spoilt ? absl::OkStatus() : run(memory, info, index, args);
    };
    return OpenModel(options);
  }

  compiled::Interpreter interpreter_{ReadCodeObject()};
};

}  // namespace mla::gfx950
