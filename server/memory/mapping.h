// Memory that is mapped into the server and, if the device can do it, pinned.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "server/executor/backend.h"

namespace mla {

// Slow to make and to destroy, so neither belongs on a call's path. Must not outlive the backend.
class Mapping {
 public:
  // Maps the start of `file`, or fresh memory if that is -1. Memory that cannot be pinned is logged
  // and still works, through staging.
  static absl::StatusOr<std::unique_ptr<Mapping>> Create(Backend& backend, int file, size_t bytes);

  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  HostSpan<uint8_t> bytes() const { return {bytes_, /*pinned=*/pin_ != nullptr}; }

 private:
  explicit Mapping(std::span<uint8_t> bytes) : bytes_(bytes) {}

  const std::span<uint8_t> bytes_;
  Buffer pin_;
};

}  // namespace mla
