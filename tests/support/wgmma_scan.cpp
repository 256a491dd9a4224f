module;
#include <algorithm>
#include <array>
#include <bitset>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.testing.wgmma_scan;

namespace cubist::testing {
namespace {

using Registers = std::bitset<256>;

struct Instruction {
  std::string text;
  bool is_guarded = false;
  std::string opcode;
  std::vector<std::string> operands;

  [[nodiscard]] bool is(std::string_view name) const { return opcode.starts_with(name); }
  [[nodiscard]] bool has(std::string_view part) const {
    return opcode.find(part) != std::string::npos;
  }
};

struct Listing {
  std::vector<Instruction> code;
  std::map<std::string, std::size_t> labels;
  std::vector<std::size_t> entries;
};

/// "/*0a70*/ @!P0 LDS.64 R4, [R2] ;"
Instruction parse_instruction(const std::string& line) {
  Instruction instruction{.text = line.substr(line.find("/*"))};
  std::string bare = line.substr(line.find("*/") + 2);
  std::ranges::replace_if(bare, [](char c) { return c == ',' || c == ';'; }, ' ');
  std::istringstream words(bare);
  words >> instruction.opcode;
  if (instruction.opcode.starts_with('@')) {
    instruction.is_guarded = true;
    words >> instruction.opcode;
  }
  for (std::string word; words >> word;) {
    instruction.operands.push_back(word);
  }
  return instruction;
}

Listing parse(std::string_view sass) {
  Listing listing;
  std::istringstream lines{std::string(sass)};
  for (std::string line; std::getline(lines, line);) {
    const std::size_t start = line.find_first_not_of(" \t");
    if (start == 0 && line.ends_with(':')) {
      listing.labels[line.substr(0, line.size() - 1)] = listing.code.size();
      if (line.starts_with(".text.")) {
        listing.entries.push_back(listing.code.size());
      }
    } else if (line.ends_with(';') && line.compare(start, 2, "/*") == 0) {
      listing.code.push_back(parse_instruction(line));
    }
  }
  return listing;
}

/// `count` registers from the one that an operand such as "R24" names; none for any other operand.
Registers registers_from(const std::string& operand, int count) {
  const bool is_register = operand.size() > 1 && operand[0] == 'R' && operand[1] != 'Z';
  return is_register ? ~(~Registers{} << count) << std::stoul(operand.substr(1)) : Registers{};
}

bool is_wgmma(const Instruction& instruction) {
  return instruction.has("GMMA.");
}

Registers operand_a(const Instruction& wgmma) {
  return registers_from(wgmma.operands.at(1), 4);
}

/// "HGMMA.64x128x16.F32 R24, ..." has 64 of them.
Registers accumulator(const Instruction& wgmma) {
  const int columns = std::stoi(wgmma.opcode.substr(wgmma.opcode.find('x') + 1));
  return registers_from(wgmma.operands.at(0), columns / 2);
}

int result_width(const Instruction& instruction) {
  if (instruction.is("LDSM")) {
    return instruction.opcode.ends_with(".4") ? 4 : instruction.opcode.ends_with(".2") ? 2 : 1;
  }
  if (instruction.has(".128") || instruction.has("MMA.")) {
    return 4;
  }
  const bool is_double = instruction.is("DADD") || instruction.is("DMUL") ||
                         instruction.is("DFMA") || instruction.is("F2F.F64") ||
                         instruction.is("I2F.F64");
  const bool is_pair = instruction.has(".64") || instruction.has(".WIDE") ||
                       (instruction.is("CS2R") && !instruction.has(".32"));
  return is_double || is_pair ? 2 : 1;
}

/// A result is the first operand, or the second after a predicate in the few that give both.
Registers written_by(const Instruction& instruction) {
  const auto is_any = [&](const auto& names) {
    return std::ranges::any_of(names, [&](const char* name) { return instruction.is(name); });
  };
  const std::vector<std::string>& operands = instruction.operands;
  if (operands.empty() ||
      is_any(std::array{"BAR", "BRX", "CALL", "NANOSLEEP", "RET", "WARPSYNC"})) {
    return {};
  }
  const bool gives_both =
      operands[0].starts_with('P') && is_any(std::array{"ATOM", "LOP3", "MATCH", "SHFL"});
  return registers_from(operands.at(gives_both ? 1 : 0), result_width(instruction));
}

/// What may be in flight at an instruction: the open group, then the committed ones, newest first.
/// The last stands for all older ones too.
using Groups = std::array<Registers, 8>;

Groups after(const Instruction& instruction, Groups groups) {
  if (is_wgmma(instruction)) {
    groups[0] |= operand_a(instruction) | accumulator(instruction);
    if (instruction.operands.back() == "gsb0") {
      const Registers oldest = groups.back();
      std::shift_right(groups.begin(), groups.end(), 1);
      groups.front().reset();
      groups.back() |= oldest;
    }
  } else if (instruction.is("WARPGROUP.DEPBAR")) {
    const std::size_t pending = std::stoul(instruction.operands.at(1), nullptr, 16);
    std::fill(groups.begin() + std::min(pending + 1, groups.size()), groups.end(), Registers{});
  }
  return groups;
}

std::vector<std::size_t> successors(const Listing& listing, std::size_t at) {
  const Instruction& instruction = listing.code[at];
  std::vector<std::size_t> next;
  if (instruction.is("BRA") || instruction.is("BRX")) {
    // Targets are spelled `(.L_x_3), or "BRANCH_TARGETS .L_x_3,.L_x_4".
    for (const std::string& operand : instruction.operands) {
      if (const std::size_t start = operand.find(".L_"); start != std::string::npos) {
        const std::size_t end = operand.find_first_of(")\"", start);
        next.push_back(listing.labels.at(operand.substr(start, end - start)));
      }
    }
  }
  const bool leaves = instruction.is("EXIT") || instruction.is("BRX") ||
                      instruction.is("BPT.TRAP") || instruction.is("RET") ||
                      (instruction.is("BRA") && instruction.operands.size() == 1);
  if ((instruction.is_guarded || !leaves) && at + 1 < listing.code.size()) {
    next.push_back(at + 1);
  }
  return next;
}

/// For each instruction that can be reached, the union over all paths to it.
std::vector<std::optional<Groups>> groups_in_flight(const Listing& listing) {
  std::vector<std::optional<Groups>> before(listing.code.size());
  std::set<std::size_t> pending(listing.entries.begin(), listing.entries.end());
  for (const std::size_t entry : pending) {
    before.at(entry).emplace();
  }
  while (!pending.empty()) {
    const std::size_t at = pending.extract(pending.begin()).value();
    const Groups groups = after(listing.code[at], before[at].value_or(Groups{}));
    for (const std::size_t next : successors(listing, at)) {
      Groups joined = before[next].value_or(Groups{});
      for (std::size_t age = 0; age < joined.size(); ++age) {
        joined[age] |= groups[age];
      }
      if (std::exchange(before[next], joined) != joined) {
        pending.insert(next);
      }
    }
  }
  return before;
}

}  // namespace

WgmmaScan scan_wgmmas(std::string_view sass) {
  if (sass.find("GMMA.") == std::string_view::npos) {
    return {};
  }
  const Listing listing = parse(sass);
  const std::vector<std::optional<Groups>> before = groups_in_flight(listing);
  WgmmaScan scan;
  for (std::size_t at = 0; at < listing.code.size(); ++at) {
    const Instruction& instruction = listing.code[at];
    if (!before[at]) {
      continue;
    }
    if (is_wgmma(instruction)) {
      scan.register_operands += operand_a(instruction).any() ? 1 : 0;
      continue;
    }
    const Registers written = written_by(instruction);
    const auto is_written = [&](const Registers& group) { return (group & written).any(); };
    if (std::ranges::any_of(*before[at], is_written)) {
      scan.hazards.push_back(instruction.text);
    }
  }
  return scan;
}

}  // namespace cubist::testing
