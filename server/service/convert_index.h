// A Decode's `index`.
#pragma once

#include "server/service/convert.h"

namespace mla {

// The bytes of the lists that the call returns for its `tokens`, in the reply or beside it.
int64_t ChosenRowsBytes(const v1::Index& index, int64_t tokens);

// Checks all but `rows_to`, and adds its inputs to the call. Returns as Validate does.
absl::StatusOr<int64_t> CheckIndex(const v1::DecodeRequest& request, int64_t tokens,
                                   const Conversion& call);

Indexer IndexerFor(const v1::Index& index, int64_t tokens, CallTensors& tensors,
                   v1::DecodeResponse& response);

}  // namespace mla
