// The life of one DecodeStream on the completion queue.
#pragma once

#include "server/grpc/exchange.h"

namespace mla {

// Makes room for one more stream to arrive. Each that does makes room for the next.
void ExpectStream(CallEnvironment& environment, const Method& method);

}  // namespace mla
