// Turns a decode's items into a step's, and says how much work they are.
//
// The unit of *work* is one row against up to 16 queries.
#pragma once

#include <cstdint>

#include "server/engine/operation.h"
#include "server/executor/backend.h"

namespace mla {

// Of `item` over a layer of `length` rows.
int64_t WorkOf(const DecodeOp::Item& item, int32_t heads, int64_t length);

// Adds to `step` the tokens of item `progress.item` that remain, for as long as `work`, which it
// raises, stays within `room`. If `work` is 0, a token is added whatever its size. Returns whether
// that finished the item.
bool AddAttention(const DecodeOp& op, SequenceLayer where, int32_t length, int64_t room,
                  int64_t& work, Progress& progress, Step& step);

}  // namespace mla
