// Host memory, and whether the device can reach it.
#pragma once

#include <cstddef>
#include <span>

namespace mla {

// *Pinned* memory lies in a range from Backend::Pin and is 16-byte aligned. The device moves it
// itself; any other memory is first copied into a staging buffer by the host.
template <typename T>
class HostSpan : public std::span<T> {
 public:
  HostSpan() = default;
  template <typename U, size_t kExtent>
  HostSpan(std::span<U, kExtent> memory, bool pinned = false)
      : std::span<T>(memory), pinned_(pinned) {}
  template <typename U>
  HostSpan(HostSpan<U> other) : std::span<T>(other), pinned_(other.pinned()) {}

  bool pinned() const { return pinned_; }

  // Unlike std::span's, this keeps track of pinning.
  HostSpan subspan(size_t offset, size_t count = std::dynamic_extent) const {
    return {std::span<T>::subspan(offset, count), pinned_ && offset * sizeof(T) % 16 == 0};
  }

  // The same memory as elements of another type.
  template <typename U>
  HostSpan<U> As() const {
    return {std::span(reinterpret_cast<U*>(this->data()), this->size_bytes() / sizeof(U)), pinned_};
  }

 private:
  bool pinned_ = false;
};

}  // namespace mla
