// What the tests put where a kernel must neither read nor write.
#pragma once

#include "kernels/device_memory.h"

namespace mla::test {

inline constexpr uint8_t kPoison = 0xff;
inline constexpr int32_t kWildPage = 0x7ffffff0;

// Poisoned device memory between two guards.
class Guarded {
 public:
  absl::Status Allocate(Device& device, size_t bytes) {
    bytes_ = bytes;
    MLA_ASSIGN_OR_RETURN(buffer_, AllocatePoisoned(device, bytes + 2 * kGuardBytes));
    return absl::OkStatus();
  }

  template <typename T>
  T* data() const {
    return reinterpret_cast<T*>(buffer_.get() + kGuardBytes);
  }

  absl::StatusOr<std::vector<uint8_t>> Read(Device& device) const {
    MLA_ASSIGN_OR_RETURN(const std::vector<uint8_t> all,
                         Download<uint8_t>(device, buffer_.get(), bytes_ + 2 * kGuardBytes));
    for (size_t i = 0; i < kGuardBytes; ++i) {
      if (all[i] != kPoison || all[all.size() - 1 - i] != kPoison) {
        return absl::DataLossError("a kernel wrote outside its buffer");
      }
    }
    return std::vector<uint8_t>(all.begin() + kGuardBytes, all.end() - kGuardBytes);
  }

 private:
  static constexpr size_t kGuardBytes = 1024;

  Buffer buffer_;
  size_t bytes_ = 0;
};

}  // namespace mla::test
