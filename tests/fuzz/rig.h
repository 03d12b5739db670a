// What a call passes through in the server, without gRPC or threads.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/open_device.h"
#include "server/service/convert.h"
#include "tests/fuzz/fuzz.h"

namespace mla::fuzz {

// Made once for each layout, since memory is slow to map under a sanitizer.
struct Rig {
  static constexpr int64_t kRegionBytes = 40'000;
  static constexpr int32_t kRows = 24;  // Of each layer, on the device.

  static Rig& Chosen(Choices& choices) {
    constexpr uint32_t kFormats = std::size(kRowLayouts);
    static std::array<Rig*, 4 * kFormats> rigs = {};
    const uint32_t choice = choices.Below(rigs.size());
    Rig*& rig = rigs[choice];
    if (rig == nullptr) {
      rig = new Rig(LayoutOf(kRowLayouts[choice % kFormats].format,
                             /*host_tier=*/choice / kFormats % 2 == 1,
                             /*index_keys=*/choice >= 2 * kFormats));
    }
    return *rig;
  }

  static BackendOptions LayoutOf(KvFormat format, bool host_tier, bool index_keys) {
    const int32_t page_tokens = host_tier ? kMinHostPageTokens : 4;
    return {.format = format,
            .layers = 2,
            .page_tokens = page_tokens,
            .pages = kRows / page_tokens,
            .table_entries = 64,
            .staging_bytes = 2 << 20,
            .host_pages = host_tier ? 4 : 0,
            .docks = host_tier ? 1 : 0,
            .index_layers = index_keys ? std::vector{1} : std::vector<int32_t>()};
  }

  explicit Rig(BackendOptions options) : layout(std::move(options)) {
    const int file = memfd_create("region", MFD_ALLOW_SEALING | MFD_CLOEXEC);
    Require(ftruncate(file, kRegionBytes) == 0 && fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK) == 0,
            "the fuzzer can make its region");
    region_id = regions.Register(file).value();
    region = regions.Find(region_id, 0, kRegionBytes)->bytes;
    close(file);
  }

  bool has_host_tier() const { return layout.host_pages > 0; }

  Conversion ConversionWith(CallTensors& tensors) const { return {layout, tensors}; }

  const BackendOptions layout;
  const std::unique_ptr<Backend> backend =
      CreateBackend(OpenDevice({.backend = "cpu", .cpu_threads = 1}).value(), layout).value();
  // Too small for most tensors, which then lie on the heap, where overruns are seen.
  BufferPool buffers{Mapping::Create(*backend, -1, 16 << 10).value()};
  Regions regions{*backend, kRegionBytes, [] {}};
  uint64_t region_id = 0;
  std::span<uint8_t> region;
};

}  // namespace mla::fuzz
