// What the command lines of mla-server, mla-client and mla-bench have in common.
#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"

namespace mla {

// MLA_CACHE_BYTES for "cache-bytes".
inline std::string VariableOfFlag(const std::string& name) {
  return "MLA_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}));
}

// As CLI::App::parse, but `--flag=` has an empty value. CLI11 would give it the next argument.
inline void ParseCommandLine(CLI::App& app, int argc, const char* const* argv) {
  std::vector<std::string> backwards;  // As CLI11 takes them.
  for (int i = argc - 1; i > 0; --i) {
    const std::string word = argv[i];
    const std::string name = word.substr(0, word.find('='));
    const auto takes_value = [&](const CLI::App* command) {
      const CLI::Option* option = command->get_option_no_throw(name);
      return option != nullptr && option->get_expected_min() > 0;
    };
    if (word == name + "=" && (takes_value(&app) || !app.get_subcommands(takes_value).empty())) {
      backwards.insert(backwards.end(), {"", name});
    } else {
      backwards.push_back(word);
    }
  }
  app.parse(backwards);
}

}  // namespace mla
