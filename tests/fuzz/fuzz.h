// The fuzz targets, and what they share. A target aborts when it finds a fault.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>

namespace mla::fuzz {

void Requests(std::string_view input);
void SharedMemory(std::string_view input);
void DirectStream(std::string_view input);
void Wire(std::string_view input);
void Npy(std::string_view input);
void CommandLine(std::string_view input);

inline void Require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "Broken: %s\n", promise);
  std::abort();
}

// Decisions, read from the input. Zeros once it has run out.
class Choices {
 public:
  explicit Choices(std::string_view input) : input_(input) {}

  bool empty() const { return input_.empty(); }
  std::string_view rest() const { return input_; }

  uint64_t Bits(int bytes) {
    uint64_t bits = 0;
    for (; bytes > 0 && !empty(); --bytes, input_.remove_prefix(1)) {
      bits = bits << 8 | static_cast<uint8_t>(input_.front());
    }
    return bits;
  }
  uint32_t Below(uint32_t bound) { return Bits(1) % bound; }
  bool Rarely() { return Bits(1) >= 248; }

  // `usual`, or now and then one beside it, at an edge, or anything.
  uint64_t Near(uint64_t usual) {
    if (!Rarely()) return usual;
    switch (Below(4)) {
      case 0:
        return usual + 1;
      case 1:
        return usual - 1;
      case 2:
        return (uint64_t{1} << Below(64)) - Below(3);
      default:
        return Bits(8);
    }
  }

 private:
  std::string_view input_;
};

// A file in memory that holds `contents`, until the next call. Returns its path.
std::string FileWith(std::string_view contents);

}  // namespace mla::fuzz
