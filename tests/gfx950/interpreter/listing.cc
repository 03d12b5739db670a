#include "tests/gfx950/interpreter/listing.h"

#include <bit>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>
#include <utility>

namespace mla::gfx950::compiled {
namespace {

bool Strip(std::string& text, std::string_view prefix, std::string_view suffix = "") {
  if (!text.starts_with(prefix) || !text.ends_with(suffix)) return false;
  text = text.substr(prefix.size(), text.size() - prefix.size() - suffix.size());
  return true;
}

// Nothing if `text` is not an operand but a modifier.
std::optional<Operand> ParseOperand(std::string text, bool wide) {
  static const std::map<std::string, Operand> named = {{"off", {}},
                                                       {"m0", {Operand::kScalar, kM0}},
                                                       {"vcc", {Operand::kScalar, kVcc, 2}},
                                                       {"vcc_lo", {Operand::kScalar, kVcc}},
                                                       {"vcc_hi", {Operand::kScalar, kVcc + 1}},
                                                       {"exec", {Operand::kScalar, kExec, 2}},
                                                       {"exec_lo", {Operand::kScalar, kExec}},
                                                       {"exec_hi", {Operand::kScalar, kExec + 1}}};
  if (const auto found = named.find(text); found != named.end()) return found->second;

  Operand operand;
  operand.negate = text[0] == '-' && std::isdigit(text[1]) == 0 && Strip(text, "-");
  operand.absolute = Strip(text, "|", "|");
  operand.sign_extend = Strip(text, "sext(", ")");
  if (text[0] == '-' || std::isdigit(text[0]) != 0) {
    operand.kind = Operand::kConstant;
    operand.constant = text.find('.') == std::string::npos ? std::stoll(text, nullptr, 0)
                       : wide ? std::bit_cast<uint64_t>(std::stod(text))
                              : std::bit_cast<uint32_t>(std::stof(text));
    return operand;
  }
  const bool range = text[1] == '[';
  if (text.find_first_of("sva") != 0 || (!range && std::isdigit(text[1]) == 0)) return std::nullopt;
  const int first = std::stoi(text.substr(range ? 2 : 1));
  operand.kind = text[0] == 's' ? Operand::kScalar : Operand::kVector;
  operand.index = first + (text[0] == 'a' ? kFirstAccumulator : 0);
  if (range) operand.count = std::stoi(text.substr(text.find(':') + 1)) - first + 1;
  return operand;
}

void ParseModifier(const std::string& text, Line& line) {
  const size_t separator = text.find_first_of(":(");
  const std::string name = text.substr(0, separator);
  std::string value = separator == std::string::npos ? "1" : text.substr(separator + 1);
  if (name == "dst_sel" || name == "src0_sel" || name == "src1_sel") {
    const size_t sources = line.operands.size() - (line.opcode.starts_with("v_cndmask") ? 1 : 0);
    const size_t first = sources > 2 ? sources - 2 : 1;
    const int bits = Strip(value, "BYTE_") ? 8 : Strip(value, "WORD_") ? 16 : 32;
    line.operands[name == "dst_sel" ? 0 : first + name[3] - '0'].field = {
        bits == 32 ? 0 : bits * std::stoi(value), bits};
  } else if (name == "dst_unused") {
    line.modifiers[value] = 1;
  } else if (Strip(value, "[", "]")) {
    int& bits = line.modifiers[name];
    for (size_t i = 0; i < value.size(); i += 2) bits |= (value[i] == '1') << (i / 2);
  } else {
    line.modifiers[name] = std::strtol(value.c_str(), nullptr, 0);
  }
}

// Rewrites the forms that have an implicit operand or a 16-bit immediate as the general ones.
void Generalise(Line& line) {
  std::string& opcode = line.opcode;
  std::vector<Operand>& operands = line.operands;
  if (opcode == "v_fmac_f32") operands.push_back(operands[0]);
  if (opcode == "s_addk_i32" || opcode.starts_with("s_bitset") || opcode == "s_mulk_i32") {
    operands.insert(operands.begin(), Operand(operands[0]));
  }
  if (opcode.starts_with("s_") && opcode.substr(5, 2) == "k_") {
    opcode.erase(5, 1);
    uint64_t& immediate = operands.back().constant;
    if (opcode.ends_with("i32")) immediate = int64_t{static_cast<int16_t>(immediate)};
  }
}

// As in "\tv_mov_b32_e32 v1, 0   // 000000003F08: 7E020280".
Line ParseLine(const std::string& text, int number) {
  const size_t comment = text.find("//");
  Line line = {number, std::stoull(text.substr(comment + 2), nullptr, 16)};
  std::istringstream words(text.substr(0, comment));
  words >> line.opcode;
  for (const char* encoding : {"_e32", "_e64", "_sdwa"}) Strip(line.opcode, "", encoding);
  for (std::string word; words >> word;) {
    Strip(word, "", ",");
    if (const std::optional<Operand> operand = ParseOperand(word, line.opcode.ends_with("64"))) {
      line.operands.push_back(*operand);
    } else {
      ParseModifier(word, line);
    }
  }
  Generalise(line);
  return line;
}

void ReadNotes(const std::string& path, Listing& listing) {
  std::ifstream file(path);
  std::map<std::string, int> notes;
  std::string name;
  for (std::string text; std::getline(file, text);) {
    const size_t dot = text.find(" .");
    const size_t colon = text.find(':');
    if (dot == std::string::npos || colon == std::string::npos) continue;
    const std::string key = text.substr(dot + 2, colon - dot - 2);
    if (key == "name") name = text.substr(text.rfind(' ') + 1);
    notes[key] = std::strtol(&text[colon + 1], nullptr, 10);
    // Keys are sorted, and this is each kernel's last.
    if (key == "wavefront_size") listing.kernels[name].notes = std::exchange(notes, {});
  }
}

}  // namespace

Listing ReadListing(const std::string& disassembly_file, const std::string& notes_file) {
  Listing listing = {disassembly_file};
  std::ifstream file(disassembly_file);
  KernelCode* kernel = nullptr;
  int number = 1;
  for (std::string text; std::getline(file, text); ++number) {
    if (Strip(text, "", ">:")) {
      kernel = &listing.kernels[text.substr(text.find('<') + 1)];
      kernel->begin = listing.lines.size();
    } else if (kernel != nullptr && text.find("//") != std::string::npos) {
      listing.lines.push_back(ParseLine(text, number));
      kernel->end = listing.lines.size();
    }
  }
  ReadNotes(notes_file, listing);
  return listing;
}

}  // namespace mla::gfx950::compiled
