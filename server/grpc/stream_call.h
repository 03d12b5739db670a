// The life of one DecodeStream on the completion queue.
#pragma once

#include "server/grpc/exchange.h"

namespace mla {

// Makes room for one more stream to arrive. Each that does makes room for the next.
void ExpectStream(CallEnvironment& environment, const Method& method);

// A DecodeStreamResponse around what Exchange::Finish gave.
WireReply StreamReply(uint64_t tag, const absl::Status& status, WireReply response);

// Unlike Clear, it keeps the memory of the request's items, for the next one to be parsed into.
void ClearForReuse(v1::DecodeStreamRequest& message);

}  // namespace mla
