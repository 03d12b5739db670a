// A decode that is small on the wire and long on the device, whatever the device's speed.
#pragma once

#include <string>
#include <vector>

#include "tests/stress/witness.h"

namespace mla::stress {

struct LongContext {
  // For the server. The cpu backend gets one thread, so that callers do not compete with it.
  static std::vector<std::string> Flags();

  // Makes a sequence, and finds a call on it whose kernels take at least 2 ms.
  explicit LongContext(const Client& client);

  // `times` as much as that call, as far as max_items allows.
  v1::DecodeRequest Decode(int times = 1) const;

  const RowPool pool{KvFormat::kFp8, /*seed=*/1};
  const int max_items;
  int64_t rows = 1024;
  int items = 1;
};

}  // namespace mla::stress
