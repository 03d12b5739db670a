// What a call passes through in the server, without gRPC or threads.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/open_device.h"
#include "server/service/convert.h"
#include "tests/fuzz/fuzz.h"

namespace mla::fuzz {

// Made once for each format, since memory is slow to map under a sanitizer.
struct Rig {
  static constexpr int64_t kRegionBytes = 40'000;

  static Rig& For(KvFormat format) {
    static std::array<Rig*, 6> rigs = {};
    Rig*& rig = rigs[static_cast<int>(format)];
    if (rig == nullptr) rig = new Rig(format);
    return *rig;
  }

  explicit Rig(KvFormat format) : layout{format, 2, 4, 6, 64, 2 << 20} {
    const int file = memfd_create("region", MFD_ALLOW_SEALING | MFD_CLOEXEC);
    Require(ftruncate(file, kRegionBytes) == 0 && fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK) == 0,
            "the fuzzer can make its region");
    region_id = regions.Register(file).value();
    region = regions.Find(region_id, 0, kRegionBytes)->bytes;
    close(file);
  }

  Conversion ConversionWith(CallTensors& tensors) const {
    return {layout, backend->info().capabilities, tensors};
  }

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
