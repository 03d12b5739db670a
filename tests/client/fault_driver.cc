// Lets the table of fault scenarios in tests/python drive mla::Decoder.
//
// Usage: mla-fault-driver ADDRESS unary|stream|shm TIMEOUT_MS RETRY_MS CONNECT_MS GIVE_UP
//
// It prints "ok" once it is open, and then answers each line of stdin with one line: "ok" and the
// results, or a word for the kind of failure and the message. Driver::Run has the commands. A row
// holds one value 576 times and queries are zero, so an output is the mean of the rows.
#include <algorithm>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/format.h"
#include "mla/decoder.h"

namespace mla {
namespace {

using Words = std::vector<std::string>;

class Driver {
 public:
  explicit Driver(Decoder decoder) : decoder_(std::move(decoder)) {}

  std::string Answer(const Words& words) {
    named_.clear();
    const absl::StatusOr<std::string> results = Run(words);
    if (results.ok()) return "ok" + *results;
    return absl::StrCat(Verdict(results.status()), " ", absl::CEscape(results.status().message()));
  }

 private:
  // Each result has a space before it.
  absl::StatusOr<std::string> Run(const Words& words) {
    const std::string& command = words.at(0);
    const std::string& name = words.at(1);
    if (command == "create") return Keep(name, decoder_.Create(name));
    if (command == "fork") return Keep(words.at(2), Named(name).Fork());
    if (command == "step") return Decode({words.begin() + 2, words.end()}, std::stof(words[1]));
    if (command == "look") return Decode({words.begin() + 1, words.end()}, std::nullopt);
    if (command == "state") {
      const TrackedSequence& sequence = Named(name);
      const char* state = sequence.taken_over() ? "taken_over" : sequence.lost() ? "lost" : "open";
      return absl::StrCat(" ", state, " ", sequence.lengths()[0]);
    }
    if (command == "attach") {
      MLA_RETURN_IF_ERROR(Keep(name, decoder_.Attach(words.at(2))).status());
    } else if (command == "write") {
      const std::vector<float> rows(std::stoul(words.at(2)) * kRowValues, std::stof(words.at(3)));
      MLA_RETURN_IF_ERROR(Named(name).Prefill(0, TensorRef::F32(rows)));
    } else if (command == "truncate") {
      MLA_RETURN_IF_ERROR(Named(name).Truncate(std::stoul(words.at(2))));
    } else if (command == "reserve") {
      MLA_RETURN_IF_ERROR(Named(name).Reserve(std::stoul(words.at(2))));
    } else if (command == "release") {
      sequences_.erase(name);
    } else {
      return absl::InvalidArgumentError("there is no command " + command);
    }
    return "";
  }

  TrackedSequence& Named(const std::string& name) {
    return *named_.emplace_back(&sequences_.at(name));
  }

  absl::StatusOr<std::string> Keep(const std::string& name, absl::StatusOr<TrackedSequence> made) {
    if (!made.ok()) return made.status();
    return " " + sequences_.insert_or_assign(name, *std::move(made)).first->second.id();
  }

  absl::StatusOr<std::string> Decode(const Words& names, std::optional<float> new_value) {
    const std::vector<float> query(names.size() * kRowValues);
    const std::vector<float> rows(new_value ? query.size() : 0, new_value.value_or(0));
    Decoder::Batch batch = {.heads = 1,
                            .softmax_scale = 1,
                            .query = TensorRef::F32(query),
                            .new_rows = TensorRef::F32(rows)};
    for (const std::string& name : names) {
      batch.items.push_back({.sequence = &Named(name), .new_rows = new_value ? 1u : 0u});
    }
    MLA_ASSIGN_OR_RETURN(const v1::DecodeResponse response, decoder_.Decode(batch));
    MLA_ASSIGN_OR_RETURN(const std::vector<float> output, ToFloats(response.output()));
    std::string means;
    for (size_t at = 0; at < output.size(); at += kLatentValues) {
      absl::StrAppend(&means, " ", output[at]);
    }
    return means;
  }

  const char* Verdict(const absl::Status& status) const {
    switch (KindOf(status)) {
      case FailureKind::kSequenceLost:
        return std::ranges::any_of(named_, &TrackedSequence::taken_over) ? "taken_over" : "lost";
      case FailureKind::kCacheFull:
        return "cache_full";
      case FailureKind::kDraining:
        return "draining";
      case FailureKind::kOverloaded:
        return "overloaded";
      case FailureKind::kUnreachable:
        return "unreachable";
      case FailureKind::kAccessDenied:
        return "denied";
      case FailureKind::kNone:
      case FailureKind::kStopped:
      case FailureKind::kBadRequest:
        break;
    }
    return "bad_request";
  }

  const Decoder decoder_;
  std::map<std::string, TrackedSequence> sequences_;
  std::vector<TrackedSequence*> named_;  // By the current command.
};

absl::Status Drive(const Words& arguments) {
  if (arguments.size() != 6) return absl::InvalidArgumentError("expected 6 arguments");
  const std::map<std::string, Transport> transports = {
      {"unary", Transport::kUnary}, {"stream", Transport::kStream}, {"shm", Transport::kShared}};
  const auto time = [&](int at) { return std::chrono::milliseconds(std::stoi(arguments[at])); };
  MLA_ASSIGN_OR_RETURN(
      const Client client,
      Client::Connect(arguments[0], {.connect_timeout = time(4), .call_timeout = time(2)}));
  MLA_ASSIGN_OR_RETURN(Decoder decoder,
                       Decoder::Open(client, {.transport = transports.at(arguments[1]),
                                              .retry_time = time(3),
                                              .chunk_bytes = 4096,
                                              .give_up = arguments[5] == "1"}));
  Driver driver(std::move(decoder));
  std::cout << "ok\n";  // Reading from cin flushes it.
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << driver.Answer(absl::StrSplit(line, ' ')) << "\n";
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace mla

int main(int argc, char** argv) {
  const absl::Status outcome = mla::Drive({argv + 1, argv + argc});
  if (!outcome.ok()) std::cerr << "mla-fault-driver: " << outcome << "\n";
  return outcome.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
