// Prices attention by the model that the planner deals it by.
//
// The unit of *work* is a nanosecond of the whole device, as that model has it. Backlog learns how
// this compares with real time.
#pragma once

#include <cstdint>

#include "kernels/plan/plan.h"
#include "server/cache/operation.h"
#include "server/executor/backend.h"

namespace mla {

// Engine thread only.
class CostModel {
 public:
  explicit CostModel(const Backend& backend) : backend_(backend) {}

  // Of `queries` that share a pass over `rows`. At least 1.
  int64_t Work(Precision precision, int64_t rows, int32_t queries);
  // Of one item of `op`, over a layer of `length` rows.
  int64_t Work(const DecodeOp& op, const DecodeOp::Item& item, int64_t length);

  // The least work that a step may take, however slow the device seems: 5 ms of two AVX2 cores.
  int64_t LeastStepWork() { return Work(Precision::kDefault, 1 << 14, 16); }

 private:
  const Backend& backend_;
  // The last kernel that was asked about, since the items of a call are nearly always alike.
  Precision precision_ = Precision::kDefault;
  int32_t queries_ = 0;
  KernelModel kernel_{};
};

}  // namespace mla
