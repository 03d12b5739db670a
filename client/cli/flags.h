// mla-client's commands and flags, from its command line and its MLA_ variables.
#pragma once

#include <string>
#include <variant>

#include "client/cli/admin.h"
#include "client/cli/bench.h"
#include "client/cli/decode.h"

namespace mla::cli {

struct Flags {
  std::string command;
  std::string target = "127.0.0.1:50051";
  ClientOptions client;
  bool json = false;
  std::string service;
  bool wait = false;
  bool resume = false;
  std::string prefix;
  ReleaseOptions release;
  DecodeOptions decode;
  BenchOptions bench;
};

// The flags, or the exit status once it has printed the help, the version or a mistake.
std::variant<Flags, int> ParseFlags(int argc, char** argv);

}  // namespace mla::cli
