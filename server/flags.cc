#include "server/flags.h"

#include <CLI/CLI.hpp>
#include <bit>
#include <cstdlib>
#include <map>
#include <numeric>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/base/command_line.h"
#include "kernels/rows/names.h"
#include "server/cache/cache_layout.h"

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

absl::StatusOr<RowShape> RowWidth(const std::string& text) {
  const std::optional<RowShape> shape = ShapeOfWidth(Integer(1, kMaxKeyWidth)(text).value_or(-1));
  if (shape) return *shape;
  return absl::InvalidArgumentError("expected " + WidthsText());
}

absl::StatusOr<int32_t> PageTokens(const std::string& text) {
  absl::StatusOr<int32_t> value = Integer(1, kMaxPageTokens)(text);
  if (value.ok() && std::has_single_bit(static_cast<uint32_t>(*value))) return value;
  return absl::InvalidArgumentError(
      absl::StrCat("expected a power of two from 1 to ", kMaxPageTokens));
}

// A number and one of `units`, in the smallest of them. CLI11 is given only the unit, since it
// would refuse the fraction of 1.5GiB, or round the result to six digits.
std::optional<int64_t> Quantity(const std::string& text, const CLI::Validator& units, double least,
                                double most) {
  const size_t digits = std::min(text.find_first_not_of("0123456789. "), text.size());
  std::string unit = "1" + text.substr(digits);
  double number = 0;
  double factor = 0;
  try {
    units(unit);
  } catch (const CLI::ValidationError&) {
    return std::nullopt;
  }
  if (!absl::SimpleAtod(unit, &factor) || !absl::SimpleAtod(text.substr(0, digits), &number)) {
    return std::nullopt;
  }
  number *= factor;
  if (number < least || number > most) return std::nullopt;
  return static_cast<int64_t>(number);
}

absl::StatusOr<int64_t> Size(const std::string& text) {
  const CLI::AsSizeValue units(/*kb_is_1000=*/true);
  if (const std::optional<int64_t> bytes = Quantity(text, units, 1, 0x1p50)) return *bytes;
  return absl::InvalidArgumentError(
      "expected a size from 1 byte to 1024TiB, such as 1000000, 512MiB or 8GiB");
}

absl::StatusOr<std::optional<int64_t>> SizeOrAuto(const std::string& text) {
  if (text == "auto") return std::nullopt;
  const absl::StatusOr<int64_t> size = Size(text);
  if (size.ok()) return *size;
  return absl::InvalidArgumentError(absl::StrCat(size.status().message(), ", or auto"));
}

// Less would refuse a message of the largest size even if it came alone.
absl::StatusOr<int64_t> ReceiveSize(const std::string& text) {
  absl::StatusOr<int64_t> size = Size(text);
  if (!size.ok() || *size >= 2 * kMaxMessageBytes) return size;
  return absl::InvalidArgumentError("expected at least 512MiB, twice max_message_bytes");
}

absl::StatusOr<Clock::duration> Duration(const std::string& text) {
  if (text == "0") return Clock::duration::zero();
  const CLI::AsNumberWithUnit units(
      std::map<std::string, int64_t>{{"ms", 1}, {"s", 1000}, {"m", 60'000}, {"h", 3'600'000}},
      CLI::AsNumberWithUnit::Options(CLI::AsNumberWithUnit::CASE_INSENSITIVE |
                                     CLI::AsNumberWithUnit::UNIT_REQUIRED));
  if (const std::optional<int64_t> time = Quantity(text, units, 0, 8760 * 3.6e6);
      time && (*time > 0 || text.find_first_of("123456789") == std::string::npos)) {
    return std::chrono::milliseconds(*time);
  }
  return absl::InvalidArgumentError(
      "expected 0, or a time from 1ms to 8760h, such as 500ms, 90s or 10m");
}

absl::StatusOr<int64_t> SizeOrNone(const std::string& text) { return text == "0" ? 0 : Size(text); }

absl::StatusOr<Clock::duration> PositiveDuration(const std::string& text) {
  absl::StatusOr<Clock::duration> time = Duration(text);
  if (time.ok() && *time > Clock::duration::zero()) return time;
  return absl::InvalidArgumentError("expected a time from 1ms to 8760h, such as 500ms, 90s or 10m");
}

absl::StatusOr<std::string> Path(const std::string& text) {
  if (!text.empty()) return text;
  return absl::InvalidArgumentError("expected the path of a file");
}

absl::StatusOr<bool> Boolean(const std::string& text) {
  if (bool value = false; absl::SimpleAtob(text, &value)) return value;
  return absl::InvalidArgumentError("expected true or false");
}

// Unlike in Boolean, 0 and 1 are layers.
absl::StatusOr<std::vector<int32_t>> LayerList(const std::string& text) {
  if (text == "true" || text == "all") return std::vector{-1};
  if (text == "false") return std::vector<int32_t>();
  std::set<int32_t> layers;
  for (const absl::string_view part : absl::StrSplit(text, ',')) {
    const absl::StatusOr<int32_t> layer = Integer(0, kMaxLayers - 1)(std::string(part));
    if (!layer.ok())
      return absl::InvalidArgumentError("expected all, false, or layers such as 0,4,8");
    layers.insert(*layer);
  }
  return std::vector(layers.begin(), layers.end());
}

absl::StatusOr<Address> UnixAddress(const std::string& text) {
  if (!text.starts_with("unix:")) return absl::InvalidArgumentError("expected unix:PATH");
  return ParseAddress(text);
}

absl::StatusOr<Address> TcpAddress(const std::string& text) {
  if (text.starts_with("unix:")) return absl::InvalidArgumentError("expected HOST:PORT");
  return ParseAddress(text);
}

// Without a `placeholder`, the flag needs no value.
void AddOption(CLI::App& app, const std::string& name, const std::string& placeholder,
               const std::function<absl::Status(const std::string&)>& assign,
               const std::string& help) {
  const std::string variable = VariableOfFlag(name.substr(2));
  const auto take = [=](const CLI::results_t& values) {
    const std::string& text = values.back();
    const absl::Status status = assign(text);
    if (status.ok()) return true;
    const char* set = std::getenv(variable.c_str());
    throw CLI::ValidationError(
        absl::StrCat(name, set != nullptr && text == set ? " (" + variable + ")" : "", " is \"",
                     absl::CEscape(text), "\", ", status.message()));
  };
  CLI::Option* option = app.add_option(name, take, help)
                            ->envname(variable)
                            ->type_name(placeholder)
                            ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  if (placeholder.empty()) option->expected(0);
  // CLI11 takes an empty variable for an unset one, which for a file would turn a protection off.
  if (const char* set = std::getenv(variable.c_str()); set && *set == 0 && placeholder == "FILE") {
    option->add_result("");
  }
}

template <typename T, typename Parse>
void AddFlag(CLI::App& app, const std::string& name, const std::string& placeholder, T& value,
             const Parse& parse, const std::string& help) {
  const auto assign = [&value, parse](const std::string& text) {
    const auto parsed = parse(text);
    if (parsed.ok()) value = *parsed;
    return parsed.status();
  };
  AddOption(app, name, placeholder, assign, help);
}

void AddFlags(CLI::App& app, Flags& flags) {
  const auto text = [](const std::string& value) { return absl::StatusOr<std::string>(value); };
  const std::map<std::string, LogLevel> log_levels = {{"debug", LogLevel::kDebug},
                                                      {"info", LogLevel::kInfo},
                                                      {"warning", LogLevel::kWarning},
                                                      {"error", LogLevel::kError}};
  AddFlag(app, "--backend", "NAME", flags.device.backend, text,
          "hip, cuda, cpu or gfx950-sim; auto takes the first of the first three that starts "
          "[auto]");
  AddFlag(app, "--device", "N", flags.device.index, Integer(0, 1023),
          "Which of the GPUs that the process can see [0]");
  AddFlag(app, "--kernels", "NAME", flags.device.kernels, text,
          "One of the backend's kernel sets, such as avx2 [the fastest]");
  AddFlag(app, "--on-self-test-failure", "ACTION", flags.self_test_fallback,
          OneOf<bool>({{"fallback", true}, {"exit", false}}),
          "If a GPU's kernels fail at start: fallback to slow ones, or exit [fallback]");
  AddFlag(app, "--cpu-threads", "N", flags.device.cpu_threads, Integer(0, 1024),
          "Threads of the cpu backend; 0 is one for each core [0]");
  AddFlag(app, "--kv-format", "FORMAT", flags.kv_format, OneOf(KvFormatsByName()),
          "How the cache stores rows: bf16, fp8, mxfp4 or flashmla [fp8]");
  AddFlag(app, "--row-width", "N", flags.row_shape, RowWidth,
          "Values in a row: 576, 512 or 320 [576]");
  AddFlag(app, "--batch-invariant", "", flags.batch_invariant, Boolean,
          "Give each token the same output bits in any batch, at some cost in speed");
  AddFlag(app, "--layers", "N", flags.layers, Integer(1, kMaxLayers), "Layers of the model [1]");
  AddFlag(app, "--index-keys", "", flags.index_layers, LayerList,
          "Keep an index key beside each row: in all layers, or as in --index-keys=0,4,8");
  AddFlag(app, "--cache-bytes", "SIZE", flags.cache_bytes, SizeOrAuto,
          "Size of the KV pool, as in 8GiB; auto is 90% of a GPU's free memory, or half of the "
          "host's for cpu [1GiB]");
  AddFlag(app, "--page-tokens", "N", flags.page_tokens, PageTokens,
          "Tokens in a page: a power of two from 1 to 256 [64]");
  AddFlag(app, "--prefix-cache", "", flags.prefix_cache, Boolean,
          "Keep published pages after their sequences, until their room is needed");
  AddFlag(app, "--host-cache-bytes", "SIZE", flags.host_cache_bytes, SizeOrNone,
          "Pinned host memory to which idle sequences and published pages move when the pool is "
          "short [0]");
  AddFlag(app, "--park-after", "TIME", flags.park_after, PositiveDuration,
          "How long a sequence must go unused before it may move there, or its saved pages "
          "give way [1s]");
  AddFlag(app, "--store-dir", "DIR", flags.store_dir, text,
          "A folder to which the cache is saved, and from which it is served after a restart");
  AddFlag(app, "--store-bytes", "SIZE", flags.store_bytes, SizeOrNone,
          "Bound on the pages in that folder [twice the pool and the host tier]");
  AddFlag(app, "--stop-save-time", "TIME", flags.stop_save_time, Duration,
          "How long a server that is told to stop may go on saving; 0 does not save [5s]");
  AddFlag(app, "--queue-bytes", "SIZE", flags.queue_bytes, Size,
          "Bound on the requests and replies of waiting and running calls [1GiB]");
  AddFlag(app, "--receive-bytes", "SIZE", flags.receive_bytes, ReceiveSize,
          "Bound on the requests that are being received [1GiB]");
  AddFlag(app, "--max-queue-wait", "TIME", flags.max_queue_wait, Duration,
          "Refuse a decode that would wait longer; 0 leaves it to each call's deadline [0]");
  AddFlag(app, "--idle-lease", "TIME", flags.idle_lease, Duration,
          "Release a sequence that no call names for this long; 0 never does [0]");
  AddFlag(app, "--step-timeout", "TIME", flags.step_timeout, Duration,
          "A longer step is a device fault; 0 waits for ever [10s on a GPU, 120s on cpu]");
  AddFlag(app, "--max-streams", "N", flags.max_streams, Integer(1, 1 << 16),
          "Open DecodeStream calls [1024]");
  AddFlag(app, "--max-connections", "N", flags.max_connections, Integer(1, 1 << 16),
          "Connections to each address [1024]");
  AddFlag(app, "--listen", "ADDRESS", flags.listen, ParseAddress,
          "HOST:PORT or unix:PATH for gRPC; port 0 takes a free one [127.0.0.1:50051]");
  AddFlag(app, "--local-listen", "ADDRESS", flags.local_listen, UnixAddress,
          "A second address, unix:PATH, that never has TLS [none]");
  AddFlag(app, "--health-listen", "ADDRESS", flags.health_listen, TcpAddress,
          "HOST:PORT for gRPC health alone, without TLS [none]");
  AddFlag(app, "--tls-cert", "FILE", flags.tls.cert, Path,
          "PEM certificate chain: TLS on --listen");
  AddFlag(app, "--tls-key", "FILE", flags.tls.key, Path, "Its PEM private key");
  AddFlag(app, "--tls-client-ca", "FILE", flags.tls.client_ca, Path,
          "Callers need a certificate from one of these PEM authorities");
  AddFlag(app, "--token-file", "FILE", flags.token_file, Path,
          "Calls other than health need one of these bearer tokens, one to a line");
  AddFlag(app, "--metrics-listen", "ADDRESS", flags.metrics_listen, TcpAddress,
          "HOST:PORT for /metrics; port 0 takes a free one [127.0.0.1:9464]");
  AddFlag(app, "--rpc-threads", "N", flags.rpc_threads, Integer(0, 256),
          "Threads that receive and answer calls; 0 is half the cores, from 2 to 8 [0]");
  AddFlag(app, "--spin-us", "N", flags.spin_us, Integer(0, 1'000'000),
          "How long two threads poll for the next call before they sleep [5000 with a GPU and at "
          "least 4 cores, or else 0]");
  AddFlag(app, "--allow-shared-memory", "", flags.allow_shared_memory, Boolean,
          "Let callers on this host register regions of memory and name tensors in them");
  AddFlag(app, "--shared-memory-bytes", "SIZE", flags.shared_memory_bytes, Size,
          "Bound on all registered regions together [4GiB]");
  AddFlag(app, "--allow-core-dumps", "", flags.allow_core_dumps, Boolean,
          "With hip, keep the limit on core files. Unless it is 0, a GPU fault then aborts the "
          "server and dumps the cache");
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
    ParseCommandLine(app, argc, argv);
  } catch (const CLI::CallForVersion& version) {
    flags.output = absl::StrCat(version.what(), "\n");
  } catch (const CLI::CallForHelp&) {
    flags.output = app.help();
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(error.what());
  }
  if (flags.tls.cert.empty() != flags.tls.key.empty()) {
    return absl::InvalidArgumentError("--tls-cert and --tls-key need each other");
  }
  if (!flags.tls.client_ca.empty() && !flags.tls.enabled()) {
    return absl::InvalidArgumentError("--tls-client-ca needs --tls-cert and --tls-key");
  }
  if (std::vector<int32_t>& keyed = flags.index_layers; keyed == std::vector{-1}) {
    keyed.resize(flags.layers);
    std::iota(keyed.begin(), keyed.end(), 0);
  } else if (!keyed.empty() && keyed.back() >= flags.layers) {
    return absl::InvalidArgumentError(absl::StrCat("--index-keys has layer ", keyed.back(),
                                                   ", expected 0 to ", flags.layers - 1,
                                                   " (--layers is ", flags.layers, ")"));
  }
  return flags;
}

}  // namespace mla
