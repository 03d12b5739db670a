// What users type and save: files of tensors, both programs' flags, and token files.
#include <algorithm>
#include <bit>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "client/cli/flags.h"
#include "client/cli/tensor_file.h"
#include "server/cache/cache_layout.h"
#include "server/flags.h"
#include "tests/fuzz/fuzz.h"

namespace mla::fuzz {
namespace {

const std::vector<std::string>& FlagNames() {
  static const std::vector<std::string> names = [] {
    const std::array argv = {"mla-server", "--help"};
    const std::string help = ParseFlags(argv.size(), argv.data())->output;
    std::vector<std::string> words = absl::StrSplit(help, absl::ByAnyChar(" \n"));
    std::erase_if(words, [](const std::string& word) { return !word.starts_with("--"); });
    return words;
  }();
  return names;
}

void CheckFlags(const Flags& flags) {
  Require(flags.layers >= 1 && flags.layers <= kMaxLayers && flags.page_tokens <= kMaxPageTokens &&
              std::has_single_bit(static_cast<uint32_t>(flags.page_tokens)) &&
              flags.queue_bytes > 0 && flags.receive_bytes >= kMaxMessageBytes &&
              flags.idle_lease.count() >= 0 && flags.max_queue_wait.count() >= 0 &&
              flags.park_after.count() > 0 && flags.listen.port >= 0 &&
              flags.listen.port < 1 << 16 && flags.listen.unix_path.size() < 108 &&
              flags.tls.cert.empty() == flags.tls.key.empty(),
          "every value is within its limits");
  Require(std::ranges::all_of(flags.index_layers,
                              [&](int32_t layer) { return layer >= 0 && layer < flags.layers; }),
          "every index layer exists");
  const int64_t bytes = flags.cache_bytes.value_or(1 << 30);
  const auto layout = LayOutCache({.format = flags.kv_format,
                                   .layers = flags.layers,
                                   .page_tokens = flags.page_tokens,
                                   .shape = flags.row_shape,
                                   .index_layers = flags.index_layers},
                                  bytes, flags.host_cache_bytes);
  if (!layout.ok()) return;
  Require(layout->host_pages * layout->page_bytes() <= flags.host_cache_bytes &&
              (layout->host_pages > 0) == (flags.host_cache_bytes > 0),
          "the host tier fits its bytes");
  const int64_t rows = int64_t{layout->pages} * flags.page_tokens * flags.layers;
  Require(rows > 0 && rows <= INT32_MAX && layout->pages * layout->page_bytes() <= bytes,
          "the cache fits its bytes, and its slots fit 31 bits");
}

void ParseClientFlags(std::vector<std::string> arguments) {
  std::vector<char*> argv;
  argv.reserve(arguments.size());
  for (std::string& argument : arguments) argv.push_back(argument.data());
  std::cout.setstate(std::ios::failbit);  // It prints its help and its errors.
  std::cerr.setstate(std::ios::failbit);
  const auto parsed = cli::ParseFlags(static_cast<int>(argv.size()), argv.data());
  const auto* flags = std::get_if<cli::Flags>(&parsed);
  Require(flags == nullptr || (flags->bench.batch > 0 && flags->bench.callers > 0 &&
                               flags->client.call_timeout.count() > 0),
          "every count is within its limits");
}

// Most inputs are a header's text, which gets the right start and some data: 48 bytes are what the
// dictionary's .safetensors headers describe.
std::string Framed(std::string_view input) {
  const std::string length = {static_cast<char>(input.size()),
                              static_cast<char>(input.size() >> 8)};
  std::string text(input);
  if (input.starts_with("{\""))
    return length + std::string(6, '\0') + text + std::string(48, '\x7f');
  if (!input.starts_with('{')) return text;
  return std::string("\x93NUMPY\x01\x00", 8) + length + text + std::string(4096, '\x7f');
}

}  // namespace

void Npy(std::string_view input) {
  const std::string file = Framed(input);
  const cli::TensorChoice choice = {.usual_name = "rows"};
  const absl::StatusOr<cli::StoredTensor> stored = cli::ParseTensorFile(file, choice);
  if (!stored.ok()) {
    return Require(std::ranges::all_of(stored.status().message(), absl::ascii_isprint),
                   "no byte of a file reaches the terminal as a control character");
  }
  double values = 1;
  for (const int64_t extent : stored->shape) values *= static_cast<double>(extent);
  Require(stored->data_offset <= file.size() &&
              values * ValueBytes(stored->type) <=
                  static_cast<double>(file.size() - stored->data_offset),
          "the file has all that its header promises");
  if (values == 0 || stored->shape.empty()) return;
  const absl::StatusOr<cli::TensorFile> opened = cli::TensorFile::Open(FileWith(file), choice);
  Require(opened.ok(), "a file that parses opens");
  const auto rows = opened->ReadRows(0, static_cast<int64_t>(values) / stored->shape.back());
  Require(!rows.ok() || static_cast<double>(rows->size()) == values * ValueBytes(opened->type()),
          "all its values are read");
}

// Each line is a flag's number and its value, or else any argument at all. Or the input is a token
// file after a #, or mla-client's arguments after a $.
void CommandLine(std::string_view input) {
  if (input.starts_with('#')) {
    const auto tokens = Tokens::Load(FileWith(input.substr(1)));
    return Require(!tokens.ok() || !(*tokens)->Accepts(""),
                   "no file lets in a call without a token");
  }
  std::vector<std::string> arguments = absl::StrSplit(std::string(input), '\n', absl::SkipEmpty());
  if (input.starts_with('$')) return ParseClientFlags(arguments);
  std::vector<const char*> argv = {"mla-server"};
  for (std::string& argument : arguments) {
    if (const size_t number = static_cast<uint8_t>(argument[0]); number < FlagNames().size()) {
      argument = FlagNames()[number] + "=" + argument.substr(1);
    }
    argv.push_back(argument.c_str());
  }
  const absl::StatusOr<Flags> flags = ParseFlags(static_cast<int>(argv.size()), argv.data());
  if (flags.ok()) return CheckFlags(*flags);
  Require(absl::IsInvalidArgument(flags.status()), "a bad flag is the user's to mend");
}

}  // namespace mla::fuzz
