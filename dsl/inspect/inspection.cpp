// What each kernel takes of an SM, from its IR and from ptxas's log.
module;
#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.inspect;

import cubist.cuda;
import cubist.ir;

namespace cubist {
namespace {

using detail::concat;
using detail::join;

constexpr int unlimited = std::numeric_limits<int>::max();

i64 rounded_up(i64 amount, i64 unit) {
  return ceil_div(amount, unit) * unit;
}

/// Each of an SM's four schedulers has a quarter of the registers, and gives a thread 8 at a time.
i64 blocks_by_registers(int registers, i64 warps) {
  constexpr int schedulers = 4;
  constexpr int most_registers = 256;
  if (registers == 0 || registers > most_registers) {
    return registers == 0 ? unlimited : 0;
  }
  const i64 for_a_warp = rounded_up(registers, 8) * warp_size;
  return Target::registers_per_sm / schedulers / for_a_warp * schedulers / warps;
}

i64 blocks_by_shared_memory(int bytes, const Target& target) {
  constexpr i64 reserved_for_each_block = 1024;
  return (target.shared_bytes + reserved_for_each_block) /
         rounded_up(bytes + reserved_for_each_block, 128);
}

i64 blocks_by_barriers(int barriers, const Target& target) {
  if (barriers == 0 || target.compute_capability < 90) {
    return unlimited;
  }
  return (target.compute_capability < 120 ? 2 : 1) * ir::block_slots(target) / barriers;
}

/// The part of ptxas's log that is about one kernel.
class Usage {
 public:
  Usage(std::string_view log, const std::string& entry_point) {
    const std::size_t start = log.find(concat("Function properties for ", entry_point, '\n'));
    text_ = log.substr(std::min(start, log.size()));
  }

  /// The number before the first occurrence of `words`.
  [[nodiscard]] int before(std::string_view words) const {
    const std::size_t end = text_.find(words);
    if (end == std::string_view::npos) {
      throw CompileError(concat("the log of NVRTC does not give a kernel's", words));
    }
    const std::size_t start = text_.substr(0, end).find_last_not_of("0123456789") + 1;
    int number = 0;
    std::from_chars(text_.data() + start, text_.data() + end, number);
    return number;
  }

 private:
  std::string_view text_;
};

std::vector<int> register_budgets_of(const ir::Kernel& kernel) {
  std::set<int> budgets;
  ir::walk(kernel.body, [&](const ir::Operation& operation) {
    if (operation.opcode == ir::Opcode::set_registers) {
      budgets.insert(operation.get<ir::RegisterBudget>().count);
    }
  });
  return {budgets.begin(), budgets.end()};
}

std::vector<Remark> remarks_of(const ir::Kernel& kernel, const ir::Locations& locations) {
  // Outermost first, so that a helper's remarks stand at the line that calls it.
  using Place = std::vector<std::pair<std::string, int>>;
  std::map<Place, std::vector<Remark>> by_place;
  for (const ir::Remark& made : kernel.remarks) {
    Remark remark{.text = made.text};
    Place place;
    for (const ir::Location& location : locations.chain(made.location)) {
      remark.lines.push_back({.file = location.file, .line = location.line});
      place.emplace(place.begin(), location.file, location.line);
    }
    std::vector<Remark>& others = by_place[place];
    const auto same = std::ranges::find(others, remark.text, &Remark::text);
    if (same == others.end()) {
      others.push_back(std::move(remark));
    } else {
      ++same->count;
    }
  }
  std::vector<Remark> remarks;
  for (const auto& [place, at_place] : by_place) {
    remarks.insert(remarks.end(), at_place.begin(), at_place.end());
  }
  return remarks;
}

std::string counted(int count, std::string_view thing) {
  return concat(count, ' ', thing, count == 1 ? "" : "s");
}

std::string describe(const Occupancy& occupancy) {
  constexpr std::array names{"threads", "registers", "shared memory", "barriers", "block slots"};
  std::vector<std::string> limits;
  limits.reserve(occupancy.limited_by.size());
  for (const SmResource resource : occupancy.limited_by) {
    limits.emplace_back(names.at(static_cast<std::size_t>(resource)));
  }
  return concat(counted(occupancy.blocks, "block"), " on an SM, ", occupancy.warps, " of its ",
                occupancy.most_warps, " warps; limited by ", join(limits, " and "));
}

std::string describe_spills(const KernelResources& kernel) {
  if (kernel.spill_store_bytes > 0) {
    return concat(kernel.spill_store_bytes, " bytes stored and ", kernel.spill_load_bytes,
                  " loaded, in a stack of ", kernel.stack_bytes);
  }
  return kernel.stack_bytes == 0
             ? "none"
             : concat("none, but each thread has ", kernel.stack_bytes, " bytes in local memory");
}

std::string describe(const Remark& remark) {
  std::vector<std::string> lines;
  lines.reserve(remark.lines.size());
  for (const SourceLine& line : remark.lines) {
    lines.push_back(concat(line.file.substr(line.file.rfind('/') + 1), ':', line.line));
  }
  return concat(lines.empty() ? "an unknown line" : join(lines, ", called from "), ": ",
                remark.text, remark.count > 1 ? concat(" (", remark.count, " times)") : "");
}

std::string column(const std::string& text) {
  constexpr std::size_t width = 10;
  return std::string(width - std::min(text.size(), width), ' ') + text;
}

std::string describe(const KernelResources& kernel, const Target& target) {
  const BlockDemand& block = kernel.block;
  std::string text = concat("kernel '", kernel.name, "' for ", name_of(target),
                            "\n  block:     ", counted(block.threads, "thread"));
  if (kernel.cluster_size > 1) {
    text += concat(", in clusters of ", kernel.cluster_size);
  }
  text += concat("\n  registers: ", block.registers, " for each thread");
  if (!kernel.register_budgets.empty()) {
    text += concat(" at launch; its roles change to ", join(kernel.register_budgets, " and "));
  }
  text += concat("\n  spills:    ", describe_spills(kernel),
                 "\n  occupancy: ", describe(kernel.occupancy),
                 "\n  shared:    ", block.shared_bytes, " of ", target.shared_bytes, " bytes\n");
  if (!kernel.shared_buffers.empty()) {
    text += concat(column("offset"), column("bytes"), "  buffer\n");
  }
  for (const SharedBufferUse& buffer : kernel.shared_buffers) {
    text += concat(column(concat(buffer.offset)), column(concat(buffer.bytes)), "  ", buffer.name,
                   '\n');
  }
  if (!kernel.remarks.empty()) {
    text += "  copies, conversions and products:\n";
  }
  for (const Remark& remark : kernel.remarks) {
    text += concat("    ", describe(remark), '\n');
  }
  return text;
}

}  // namespace

Occupancy occupancy_of(const BlockDemand& block, const Target& target) {
  if (block.threads < 1 || std::min({block.registers, block.shared_bytes, block.barriers}) < 0) {
    throw InputError("a block has at least one thread, and no negative demand");
  }
  const i64 warps = ceil_div(block.threads, warp_size);
  Occupancy occupancy{.most_warps = target.threads_per_sm / warp_size};

  // In the order of `SmResource`.
  const std::array<i64, 5> room{
      block.threads > Target::max_block_size ? 0 : occupancy.most_warps / warps,
      blocks_by_registers(block.registers, warps),
      blocks_by_shared_memory(block.shared_bytes, target),
      blocks_by_barriers(block.barriers, target), ir::block_slots(target)};
  occupancy.blocks = static_cast<int>(std::ranges::min(room));
  occupancy.warps = static_cast<int>(occupancy.blocks * warps);
  for (std::size_t resource = 0; resource < room.size(); ++resource) {
    if (room[resource] == occupancy.blocks) {
      occupancy.limited_by.push_back(static_cast<SmResource>(resource));
    }
  }
  return occupancy;
}

std::vector<SharedBufferUse> shared_buffers_of(const Program& program, int kernel) {
  std::vector<SharedBufferUse> buffers;
  for (const ir::SharedBuffer& buffer : program.kernels.at(kernel).shared_buffers) {
    buffers.push_back({.name = buffer.name, .offset = buffer.offset, .bytes = buffer.bytes});
  }
  std::ranges::stable_sort(buffers, {}, &SharedBufferUse::offset);
  return buffers;
}

Inspection inspect(const Program& program) {
  const CompiledProgram compiled = compile_to_cubin(program);
  Inspection inspection{.target = program.target, .warnings = compiled.warnings};
  for (int i = 0; i < std::ssize(program.kernels); ++i) {
    const ir::Kernel& kernel = program.kernels[i];
    const Usage usage(compiled.log, compiled.entry_points[i]);
    const BlockDemand block{.threads = kernel.block_size,
                            .registers = usage.before(" registers"),
                            .shared_bytes = kernel.shared_bytes(),
                            .barriers = usage.before(" barriers")};
    inspection.kernels.push_back({.name = kernel.name,
                                  .block = block,
                                  .cluster_size = kernel.cluster_size,
                                  .register_budgets = register_budgets_of(kernel),
                                  .stack_bytes = usage.before(" bytes stack frame"),
                                  .spill_store_bytes = usage.before(" bytes spill stores"),
                                  .spill_load_bytes = usage.before(" bytes spill loads"),
                                  .shared_buffers = shared_buffers_of(program, i),
                                  .occupancy = occupancy_of(block, program.target),
                                  .remarks = remarks_of(kernel, program.locations)});
  }
  return inspection;
}

std::string cuda_source(const Program& program) {
  return cuda::emit_cuda(program).text;
}

std::string describe(const Inspection& inspection) {
  std::string text;
  for (const KernelResources& kernel : inspection.kernels) {
    text += describe(kernel, inspection.target);
  }
  for (const std::string& warning : inspection.warnings) {
    text += concat("warning: ", warning, '\n');
  }
  return inspection.warnings.empty() ? text + "warnings: none\n" : text;
}

}  // namespace cubist
