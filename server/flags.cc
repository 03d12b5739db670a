#include "server/flags.h"

#include <CLI/CLI.hpp>
#include <bit>
#include <limits>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/names.h"
#include "server/engine/cache_layout.h"

namespace mla {
namespace {

// Each parser's error says only what it expected.
template <typename T>
using Parser = std::function<absl::StatusOr<T>(const std::string&)>;

Parser<int32_t> Integer(int32_t low, int32_t high) {
  return [=](const std::string& text) -> absl::StatusOr<int32_t> {
    if (int32_t value = 0; absl::SimpleAtoi(text, &value) && value >= low && value <= high) {
      return value;
    }
    return absl::InvalidArgumentError(absl::StrCat("expected ", low, " to ", high));
  };
}

template <typename T>
Parser<T> OneOf(const std::map<std::string, T>& choices) {
  return [=](const std::string& text) -> absl::StatusOr<T> {
    if (const auto found = choices.find(text); found != choices.end()) return found->second;
    const auto name = [](std::string* out, const auto& choice) { *out += choice.first; };
    return absl::InvalidArgumentError("expected one of " + absl::StrJoin(choices, ", ", name));
  };
}

absl::StatusOr<int32_t> PageTokens(const std::string& text) {
  absl::StatusOr<int32_t> value = Integer(1, kMaxPageTokens)(text);
  if (value.ok() && std::has_single_bit(static_cast<uint32_t>(*value))) return value;
  return absl::InvalidArgumentError(
      absl::StrCat("expected a power of two from 1 to ", kMaxPageTokens));
}

absl::StatusOr<int64_t> Size(const std::string& text) {
  const std::map<std::string, double> units = {
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  const size_t digits = std::min(text.find_first_not_of("0123456789. "), text.size());
  const auto unit = units.find(absl::AsciiStrToLower(text.substr(digits)));
  if (double number = 0; unit != units.end() && absl::SimpleAtod(text.substr(0, digits), &number)) {
    if (const double bytes = number * unit->second; bytes >= 1 && bytes <= 0x1p50) {
      return static_cast<int64_t>(bytes);
    }
  }
  return absl::InvalidArgumentError(
      "expected a size from 1 byte to 1024TiB, such as 1000000, 512MiB or 8GiB");
}

absl::StatusOr<Address> TcpAddress(const std::string& text) {
  if (text.starts_with("unix:")) return absl::InvalidArgumentError("expected HOST:PORT");
  return ParseAddress(text);
}

template <typename T, typename Parse>
void AddFlag(CLI::App& app, const std::string& name, const std::string& placeholder, T& value,
             const Parse& parse, const std::string& help) {
  const auto assign = [name, &value, parse](const std::string& text) {
    const absl::StatusOr<T> parsed = parse(text);
    if (!parsed.ok()) {
      throw CLI::ValidationError(
          absl::StrCat(name, " is \"", absl::CEscape(text), "\", ", parsed.status().message()));
    }
    value = *parsed;
  };
  app.add_option_function<std::string>(name, assign, help)
      ->type_name(placeholder)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
}

void AddFlags(CLI::App& app, Flags& flags) {
  const auto text = [](const std::string& value) { return value; };
  const std::map<std::string, LogLevel> log_levels = {{"debug", LogLevel::kDebug},
                                                      {"info", LogLevel::kInfo},
                                                      {"warning", LogLevel::kWarning},
                                                      {"error", LogLevel::kError}};
  AddFlag(app, "--backend", "NAME", flags.device.backend, text,
          "hip, cuda, cpu or gfx950-sim; auto takes the first of the first three that starts "
          "[auto]");
  AddFlag(app, "--kernels", "NAME", flags.device.kernels, text,
          "One of the backend's kernel sets, such as avx2 [the fastest]");
  AddFlag(app, "--on-self-test-failure", "ACTION", flags.self_test_fallback,
          OneOf<bool>({{"fallback", true}, {"exit", false}}),
          "If a GPU's kernels fail at start: fallback to slow ones, or exit [fallback]");
  AddFlag(app, "--cpu-threads", "N", flags.device.cpu_threads, Integer(0, 1024),
          "Threads of the cpu backend; 0 is one for each core [0]");
  AddFlag(app, "--kv-format", "FORMAT", flags.kv_format, OneOf(KvFormatsByName()),
          "How the cache stores rows: bf16, fp8 or mxfp4 [fp8]");
  AddFlag(app, "--layers", "N", flags.layers, Integer(1, kMaxLayers), "Layers of the model [1]");
  AddFlag(app, "--cache-bytes", "SIZE", flags.cache_bytes, Size,
          "Size of the KV pool, in bytes or with a unit, as in 8GiB [1GiB]");
  AddFlag(app, "--page-tokens", "N", flags.page_tokens, PageTokens,
          "Tokens in a page: a power of two from 1 to 256 [64]");
  AddFlag(app, "--queue-bytes", "SIZE", flags.queue_bytes, Size,
          "Bound on the requests and replies of waiting and running calls [1GiB]");
  AddFlag(app, "--listen", "ADDRESS", flags.listen, ParseAddress,
          "HOST:PORT or unix:PATH for gRPC; port 0 takes a free one [127.0.0.1:50051]");
  AddFlag(app, "--metrics-listen", "ADDRESS", flags.metrics_listen, TcpAddress,
          "HOST:PORT for /metrics; port 0 takes a free one [127.0.0.1:9464]");
  AddFlag(app, "--rpc-threads", "N", flags.rpc_threads, Integer(0, 256),
          "Threads that receive and answer calls; 0 is half the cores, from 2 to 8 [0]");
  AddFlag(app, "--spin-us", "N", flags.spin_us, Integer(0, 1'000'000),
          "How long two threads poll for the next call before they sleep [5000 with a GPU and at "
          "least 4 cores, or else 0]");
  app.add_flag("--allow-shared-memory", flags.allow_shared_memory,
               "Let callers on this host register regions of memory and name tensors in them");
  AddFlag(app, "--shared-memory-bytes", "SIZE", flags.shared_memory_bytes, Size,
          "Bound on all registered regions together [4GiB]");
  AddFlag(app, "--log-level", "LEVEL", flags.log_level, OneOf(log_levels),
          "debug, info, warning or error [info]");
}

}  // namespace

absl::StatusOr<Flags> ParseFlags(int argc, const char* const* argv) {
  Flags flags;
  CLI::App app("Serves MLA decode attention over a paged KV cache. Defaults are in brackets.",
               "mla-server");
  app.set_version_flag("--version", "mla-server " MLA_VERSION);
  AddFlags(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForVersion& version) {
    flags.output = absl::StrCat(version.what(), "\n");
  } catch (const CLI::CallForHelp&) {
    flags.output = app.help();
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(error.what());
  }
  return flags;
}

}  // namespace mla
