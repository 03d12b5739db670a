#include "client/cli/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <span>
#include <vector>

#include "kernels/base/command_line.h"
#include "kernels/rows/names.h"

namespace mla::cli {
namespace {

constexpr int kUsageExit = 2;
// No variable sets these, so that one meant for `list` cannot free a sequence.
constexpr const char* kChoosingGroup = "Which sequences (no variables)";

// With the values that Flags holds in another form.
struct Parsed : Flags {
  int timeout_ms = static_cast<int>(client.call_timeout.count());
  int connect_timeout_ms = static_cast<int>(client.connect_timeout.count());
  bool use_tls = false;
  TlsOptions tls;
  std::string precision = "default";
  std::string output_dtype = "bf16";
  std::string transport = "unary";
};

// Only the chosen command reads variables, so that one meant for another cannot fail it.
void ReadVariables(const CLI::App& app, CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const std::string& name = option->get_single_name();
    if (name == "help" || (name == "target" && app.count("--target") > 0)) continue;
    if (option->get_group() != kChoosingGroup) option->envname(VariableOfFlag(name));
  }
}

CLI::Option* AddCount(CLI::App& app, const char* name, int& count, const char* help,
                      int least = 1) {
  return app.add_option(name, count, help)
      ->capture_default_str()
      ->check(CLI::Range(least, std::numeric_limits<int>::max()).description(""));
}

CLI::App& AddCommand(CLI::App& app, Parsed& flags, const char* name, const char* help) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("--target", flags.target, "The server: HOST:PORT or unix:PATH")
      ->capture_default_str();
  AddCount(command, "--timeout-ms", flags.timeout_ms, "The deadline of each call");
  AddCount(command, "--connect-timeout-ms", flags.connect_timeout_ms,
           "How long to wait for the server's first answer");
  command.add_option("--token-file", flags.client.token_file, "Its first line is the bearer token");
  command.add_flag("--tls", flags.use_tls, "Use TLS, as each of the next four flags also does");
  command.add_option("--tls-ca", flags.tls.ca_file, "PEM file of the CAs to trust [the system's]");
  command.add_option("--tls-client-cert", flags.tls.client_cert_file, "PEM file, for mutual TLS");
  command.add_option("--tls-client-key", flags.tls.client_key_file, "PEM file of its key");
  command.add_option("--tls-server-name", flags.tls.server_name,
                     "The name in the server's certificate [the target's host]");
  command.preparse_callback([&app, &command](size_t) { ReadVariables(app, command); });
  return command;
}

void DeclareRelease(CLI::App& release, Parsed& flags) {
  CLI::Option* ids = release.add_option("ids", flags.release.ids, "Sequences to release");
  // A script's unset variable must not choose every sequence.
  const auto not_empty = [](const std::string& text) { return text.empty() ? "it is empty" : ""; };
  CLI::Option* prefix =
      release.add_option("--prefix", flags.release.prefix, "Those whose ids start with this")
          ->check(not_empty);
  CLI::Option* idle = AddCount(release, "--idle-seconds", flags.release.idle_seconds,
                               "Those that no call has named for this long")
                          ->default_str("");
  CLI::Option* all =
      release.add_flag("--all")->description("Every sequence")->disable_flag_override();
  ids->excludes(prefix, idle, all);
  all->excludes(prefix, idle);
  for (CLI::Option* option : {ids, prefix, idle, all}) option->group(kChoosingGroup);
  release.callback([=] {
    if (ids->empty() && prefix->empty() && idle->empty() && all->empty()) {
      throw CLI::RequiredError("An id, --prefix, --idle-seconds or --all");
    }
  });
  release.add_flag("--dry-run", flags.release.dry_run, "Show them, and release none");
  release.add_flag("--json", flags.json, "Print one JSON object");
}

void DeclareFlags(CLI::App& app, Parsed& flags) {
  app.set_version_flag("--version", "mla-client " MLA_VERSION);
  app.require_subcommand(0, 1);
  app.add_option("--target", flags.target)->group("");  // It may also precede the command.

  AddCommand(app, flags, "info", "Show a server's backend, cache and limits")
      .add_flag("--json", flags.json, "Print one JSON object");

  AddCommand(app, flags, "health", "Exit with 0 if a server's health is SERVING, or else with 1")
      .add_option("--service", flags.service, "serving, or accepting: it takes new sequences too");

  CLI::App& drain = AddCommand(app, flags, "drain", "Make a server refuse new sequences");
  drain.add_flag("--wait", flags.wait, "Return only when it holds no sequence");
  drain.add_flag("--resume", flags.resume, "Make it accept them again");

  AddCommand(app, flags, "save", "Write a server's cache to its --store-dir, and wait for that")
      .add_flag("--json", flags.json, "Print one JSON object");

  CLI::App& list = AddCommand(app, flags, "list", "Show a server's sequences");
  list.add_option("--prefix", flags.prefix, "Only those whose ids start with this");
  list.add_flag("--json", flags.json, "Print one JSON object");

  DeclareRelease(AddCommand(app, flags, "release", "Free sequences, whoever owns them"), flags);

  CLI::App& decode = AddCommand(app, flags, "decode", "Attend, with .npy or .safetensors files");
  decode
      .add_option("--query", flags.decode.query_path,
                  "(heads, 576), (tokens, heads, 576) or (batch, tokens, heads, 576), or of the "
                  "server's other --row-width. Tokens are causal: the last sees every row")
      ->required();
  decode
      .add_option("--rows", flags.decode.rows_path,
                  "(length, 576) or (length, 1, 576), after the batch axis if the query has one")
      ->required();
  decode.add_option("--query-tensor", flags.decode.query_tensor,
                    "Its name in a .safetensors file [query, or the only one]");
  decode.add_option("--rows-tensor", flags.decode.rows_tensor,
                    "Their name in a .safetensors file [rows, or the only one]");
  decode
      .add_option("--parents", flags.decode.parents,
                  "The tokens are a draft tree: each one's parent among them, such as -1,0,0,2")
      ->delimiter(',');
  decode
      .add_option("--softmax-scale", flags.decode.softmax_scale,
                  "The model's own; DeepSeek-V3's is 0.135234")
      ->required();
  decode
      .add_option("--output", flags.decode.output_path,
                  "(..., heads, 512): a .safetensors of --output-dtype, or else a float32 .npy")
      ->required();
  decode.add_option("--lse", flags.decode.lse_path, "Also the log-sum-exp: float32 (..., heads)");
  decode.add_option("--precision", flags.precision, "How coarsely the server may round")
      ->capture_default_str()
      ->check(CLI::IsMember(PrecisionsByName()));
  decode
      .add_option("--output-dtype", flags.output_dtype,
                  "What the server rounds its output to: f32 for results that will be merged")
      ->capture_default_str()
      ->check(CLI::IsMember({"bf16", "f32"}));

  CLI::App& bench = AddCommand(app, flags, "bench", "Measure latency and throughput under load");
  bench
      .add_option("--transport", flags.transport,
                  "A call for each decode, a stream, or a stream with shared memory")
      ->capture_default_str()
      ->check(CLI::IsMember(TransportsByName()));
  AddCount(bench, "--callers", flags.bench.callers, "Concurrent callers, each with a connection");
  AddCount(bench, "--batch", flags.bench.batch, "Sequences in each call");
  AddCount(bench, "--in-flight", flags.bench.in_flight,
           "Calls that each caller keeps in flight over shm, each with a batch of its own")
      ->check(CLI::Range(1, 64));
  AddCount(bench, "--connections", flags.bench.connections,
           "Call through the library's Decoder, which cuts large calls, over this many", 0);
  AddCount(bench, "--kv-len", flags.bench.kv_len, "Rows of each sequence");
  AddCount(bench, "--heads", flags.bench.heads, "Query heads");
  AddCount(bench, "--query-tokens", flags.bench.query_tokens, "Tokens of each sequence in a call");
  AddCount(bench, "--listed-rows", flags.bench.listed_rows,
           "Sparse attention: each query token lists this many rows, at random", 0);
  AddCount(bench, "--top-k", flags.bench.top_k,
           "Sparse attention: the server's indexer chooses this many rows for each query token", 0);
  AddCount(bench, "--index-heads", flags.bench.index_heads, "The indexer's heads, with --top-k");
  AddCount(bench, "--calls", flags.bench.calls, "Timed calls of each batch");
  AddCount(bench, "--tokens", flags.bench.tokens,
           "In place of --calls, time whole tokens: a call for each of the server's layers", 0);
  AddCount(bench, "--pause-ms", flags.bench.pause_ms, "Idle time before each timed call or token",
           0);
  AddCount(bench, "--warmup-calls", flags.bench.warmup_calls, "Untimed calls of each batch", 0);
  bench.add_flag("--json", flags.json, "Print one JSON object");
}

// Of two flags that exclude each other, the one on the command line wins over a variable.
void SettleConflicts(Parsed& flags, const CLI::App& app, std::span<char*> arguments) {
  const auto is_given = [&](const std::string& name) {
    return std::ranges::any_of(
        arguments, [&](std::string_view word) { return word.substr(0, word.find('=')) == name; });
  };
  const auto first_wins = [&](const std::string& first, const std::string& second) {
    if (is_given(first) == is_given(second)) throw CLI::ExcludesError(first, second);
    return is_given(first);
  };
  const CLI::App& bench = *app.get_subcommand("bench");
  if (bench.count("--calls") > 0 && bench.count("--tokens") > 0 &&
      first_wins("--calls", "--tokens")) {
    flags.bench.tokens = 0;
  }
  if (flags.wait && flags.resume) {
    flags.wait = first_wins("--wait", "--resume");
    flags.resume = !flags.wait;
  }
}

// An argument that was not expected may be a secret, so only a flag's name is repeated.
std::string Unexpected(const std::string& argument) {
  const std::string name = argument.substr(0, argument.find('='));
  const bool is_flag = name.starts_with("--") &&
                       name.find_first_not_of("-abcdefghijklmnopqrstuvwxyz") == std::string::npos;
  return is_flag ? name + " is not a flag of this command"
                 : "An argument is neither a command nor a flag";
}

// Those that the command has read.
std::string VariablesThatAreSet(const CLI::App& app) {
  std::string names;
  for (const CLI::App* command : app.get_subcommands()) {
    for (const CLI::Option* option : command->get_options()) {
      const std::string name = option->get_envname();
      if (!name.empty() && std::getenv(name.c_str()) != nullptr) names += " " + name;
    }
  }
  return names;
}

}  // namespace

std::variant<Flags, int> ParseFlags(int argc, char** argv) {
  CLI::App app("Calls an mla-server. Each flag also has a variable, such as MLA_TARGET.",
               "mla-client");
  Parsed flags;
  DeclareFlags(app, flags);
  const std::span<char*> arguments(argv + 1, argc - 1);
  try {
    ParseCommandLine(app, argc, argv);
    SettleConflicts(flags, app, arguments);
  } catch (const CLI::ExtrasError&) {
    app.exit(CLI::ValidationError(Unexpected(app.remaining(/*recurse=*/true).at(0))));
    return kUsageExit;
  } catch (const CLI::ParseError& error) {
    if (app.exit(error) == 0) return EXIT_SUCCESS;
    const std::string names = VariablesThatAreSet(app);
    if (!names.empty()) std::cerr << "These variables also set flags:" << names << "\n";
    return kUsageExit;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kUsageExit;
  }

  flags.command = app.get_subcommands()[0]->get_name();
  flags.client.call_timeout = std::chrono::milliseconds(flags.timeout_ms);
  flags.client.connect_timeout = std::chrono::milliseconds(flags.connect_timeout_ms);
  // Even with an empty value: a script's unset variable must not turn TLS off.
  const auto turns_tls_on = [](const CLI::Option* option) {
    return option->get_single_name().starts_with("tls-") && option->count() > 0;
  };
  if (flags.use_tls || !app.get_subcommands()[0]->get_options(turns_tls_on).empty()) {
    flags.client.tls = flags.tls;
  }
  flags.decode.precision = static_cast<v1::Precision>(PrecisionsByName().at(flags.precision));
  flags.decode.output_dtype = flags.output_dtype == "f32" ? v1::DTYPE_F32 : v1::DTYPE_BF16;
  flags.bench.transport = TransportsByName().at(flags.transport);
  return static_cast<const Flags&>(flags);
}

}  // namespace mla::cli
