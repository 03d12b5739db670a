#include "tests/stress/long_context.h"

#include <algorithm>
#include <cmath>

namespace mla::stress {
namespace {

constexpr int kLongContextHeads = 16;
constexpr double kLeastKernelSeconds = 0.002;

}  // namespace

std::vector<std::string> LongContext::Flags() {
  if (TestBackend() == "cpu") return {"--cache-bytes=512MiB", "--cpu-threads=1"};
  return {"--cache-bytes=2GiB"};
}

LongContext::LongContext(const Client& client)
    : max_items(static_cast<int>(client.limits().max_items())) {
  for (Prefill(client, pool, "context", rows);;) {
    v1::DecodeRequest request = Decode();
    request.set_return_times(true);
    double seconds = INFINITY;
    for (int i = 0; i < 5; ++i) {
      seconds = std::min(seconds, Must(client.Decode(request)).times().kernel_seconds());
    }
    if (seconds >= kLeastKernelSeconds) {
      Print("a call is %d items of %d heads over %d rows: %.1f ms on the device", items,
            kLongContextHeads, rows, seconds * 1e3);
      return;
    }
    if (2 * rows > client.limits().max_sequence_tokens()) {
      items *= 2;
      Require(items <= max_items, "no call is slow enough");
    } else {
      Must(client.ReleaseSequence("context"));
      Prefill(client, pool, "context", rows *= 2);
    }
  }
}

v1::DecodeRequest LongContext::Decode(int times) const {
  return DecodeOf(pool, "context", kLongContextHeads, std::min(items * times, max_items));
}

}  // namespace mla::stress
