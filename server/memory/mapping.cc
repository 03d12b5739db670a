#include "server/memory/mapping.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "server/base/errors.h"
#include "server/log.h"

namespace mla {
namespace {

// Mapped after each range and never touched, so that no two pinned ranges are neighbours.
constexpr size_t kGapBytes = 1;

}  // namespace

absl::StatusOr<std::unique_ptr<Mapping>> Mapping::Create(Backend& backend, int file, size_t bytes) {
  const int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED | MAP_POPULATE;
  void* address = mmap(nullptr, bytes + kGapBytes, PROT_READ | PROT_WRITE, flags, file, 0);
  if (address == MAP_FAILED) {
    const int error = errno;
    const std::string problem =
        absl::StrCat("cannot map ", bytes, " bytes to read and write: ", std::strerror(error));
    if (error != ENOMEM) return InvalidRequest(problem);
    return WithReason(Reason::kOverloaded, absl::ResourceExhaustedError(problem));
  }
  madvise(address, bytes, MADV_HUGEPAGE);  // Only a hint.
  std::unique_ptr<Mapping> mapping(new Mapping({static_cast<uint8_t*>(address), bytes}));
  if (absl::StatusOr<Buffer> pin = backend.Pin(mapping->bytes_); pin.ok()) {
    mapping->pin_ = *std::move(pin);
  } else {
    Log(LogLevel::kWarning, "cannot pin memory",
        {{"bytes", static_cast<int64_t>(bytes)}, {"error", std::string(pin.status().message())}});
  }
  return mapping;
}

Mapping::~Mapping() {
  pin_.reset();
  munmap(bytes_.data(), bytes_.size() + kGapBytes);
}

}  // namespace mla
