// mla-fuzz --target=NAME [libFuzzer's options]. scripts/sanitize builds and runs it.
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <span>

#include "server/grpc/libraries.h"
#include "tests/fuzz/fuzz.h"

namespace mla::fuzz {
namespace {

void (*target)(std::string_view) = nullptr;

}  // namespace

std::string FileWith(std::string_view contents) {
  static const int file = memfd_create("fuzz", MFD_CLOEXEC);
  Require(ftruncate(file, 0) == 0 &&
              pwrite(file, contents.data(), contents.size(), 0) == std::ssize(contents),
          "the fuzzer can write its file");
  return "/proc/self/fd/" + std::to_string(file);
}

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::map<std::string, decltype(target)> targets = {{"--target=requests", Requests},
                                                           {"--target=direct", DirectStream},
                                                           {"--target=shared", SharedMemory},
                                                           {"--target=wire", Wire},
                                                           {"--target=npy", Npy},
                                                           {"--target=flags", CommandLine}};
  for (const char* argument : std::span(*argv, *argc)) {
    if (targets.contains(argument)) target = targets.at(argument);
  }
  Require(target != nullptr, "--target is requests, shared, direct, wire, npy or flags");
  RedirectLibraryLogs();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  target({reinterpret_cast<const char*>(data), size});
  return 0;
}

}  // namespace mla::fuzz
