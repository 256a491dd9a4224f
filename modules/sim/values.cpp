// Operations on registers and variables.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module cubist.sim;

import cubist.ir;
import :operations;
import :reports;

namespace cubist::sim {
namespace {

using ir::Opcode;

/// A value with every bit of its tainted bytes set.
u64 spread(Taint taint) {
  u64 bits = 0;
  for (const int byte : EachLane(taint.bytes & 0xFFU)) {
    bits |= u64{0xFF} << (8U * byte);
  }
  return bits;
}

Taint gather(u64 bits, Origin origin) {
  u32 bytes = 0;
  for (u32 byte = 0; byte < sizeof bits; ++byte) {
    bytes |= (bits >> (8 * byte) & 0xFFU) != 0 ? 1U << byte : 0;
  }
  return Taint::of(bytes, origin);
}

/// Operations that only move or mask bits keep taints apart by byte, and pairs keep them by half.
Taint result_taint(const Step& step, int lane) {
  const ir::Arithmetic& arithmetic = step.instruction.arithmetic;
  std::array<Taint, 3> taints{};
  std::array<u64, 3> bits{};
  for (int i = 0; i < step.operand_count(); ++i) {
    taints[i] = step.operand(i).taint(lane);
    bits[i] = step.operand(i).bits[lane];
  }
  const Taint any = taints[0] | taints[1] | taints[2];
  const Opcode opcode = arithmetic.opcode;
  const u64 a = spread(taints[0]);
  const u64 b = spread(taints[1]);
  const auto halves = [](Taint low, Taint high) {
    return Taint::whole(2, low.origin) | Taint::whole(2, high.origin).moved_up(2);
  };
  if (opcode == Opcode::select && !taints[0]) {
    return taints[bits[0] != 0 ? 1 : 2];
  }
  if (opcode == Opcode::bit_and || opcode == Opcode::bit_or) {
    const u64 ones = arithmetic.result == DType::boolean ? 1 : ~u64{0};
    const u64 flip = opcode == Opcode::bit_or ? ones : 0;
    return gather((a & b) | (a & (bits[1] ^ flip)) | (b & (bits[0] ^ flip)), any.origin);
  }
  if (opcode == Opcode::bit_xor || opcode == Opcode::bit_not || opcode == Opcode::bit_cast) {
    return any;
  }
  if ((opcode == Opcode::shift_left || opcode == Opcode::shift_right) && !taints[1]) {
    return gather(ir::evaluate(arithmetic, a, bits[1]), any.origin);
  }
  if ((opcode == Opcode::byte_permute && !taints[2]) || opcode == Opcode::low_half ||
      opcode == Opcode::high_half ||
      (opcode == Opcode::convert && is_integer(arithmetic.operand) &&
       is_integer(arithmetic.result))) {
    return gather(ir::evaluate(arithmetic, a, b, bits[2]), any.origin);
  }
  if (opcode == Opcode::pack) {
    return halves(taints[0], taints[1]);
  }
  if (is_pair(arithmetic.result) && opcode != Opcode::select) {
    return halves(any.part(0, 2), any.part(2, 2));
  }
  return Taint::whole(size_of(arithmetic.result), any.origin);
}

[[noreturn]] void report_index(const Step& step, int lane, const std::string& name, i64 index,
                               i64 extent) {
  // A checked index is named like "axis 1 of x".
  const std::size_t of = name.starts_with("axis ") ? name.find(" of ") : std::string::npos;
  report(step.machine,
         {.hazard = Hazard::out_of_bounds,
          .what = concat("index ", index, " is outside ", name, ", whose extent is ", extent),
          .remedy = "guard or mask the access, or correct its index",
          .element = {of == std::string::npos ? name : name.substr(of + 4), {index}},
          .event = step.event(lane_bit(lane))});
}

/// Calls `visit(lanes, index)` for each index that operand 0 holds.
template <class Visit>
void for_each_index(const Step& step, const std::string& name, i64 length, const Visit& visit) {
  const Register& indices = step.control(0);
  const bool is_constant = (step.instruction.operands[0] & constant_slot) != 0;
  for (LaneMask rest = step.lanes; rest != 0;) {
    const int lane = first_lane(rest);
    const i64 index = from_bits<i32>(indices.bits[lane]);
    if (index < 0 || index >= length) {
      report_index(step, lane, name, index, length);
    }
    const LaneMask lanes = is_constant ? rest : lane_bit(lane);
    visit(lanes, static_cast<u32>(index));
    rest &= ~lanes;
  }
}

int shuffle_source(ir::ShuffleMode mode, int lane, u64 bits) {
  const auto amount = static_cast<int>(bits % warp_size);
  switch (mode) {
    case ir::ShuffleMode::index:
      return amount;
    case ir::ShuffleMode::up:
      return lane >= amount ? lane - amount : lane;
    case ir::ShuffleMode::down:
      return lane + amount < warp_size ? lane + amount : lane;
    case ir::ShuffleMode::butterfly:
      break;
  }
  return lane ^ amount;
}

std::string format_value(DType type, u64 bits) {
  if (is_pair(type)) {
    return concat('(', format_value(ir::half_of(type), bits & 0xFFFFU), ", ",
                  format_value(ir::half_of(type), bits >> 16U), ')');
  }
  if (type == DType::boolean) {
    return bits != 0 ? "true" : "false";
  }
  if (!is_float(type)) {
    return is_signed_integer(type) ? std::to_string(ir::to_integer(type, bits))
                                   : std::to_string(bits);
  }
  std::array<char, 32> text{};
  const int digits = type == DType::f64 ? 17 : 9;
  return {text.data(), std::to_chars(text.begin(), text.end(), decode(type, bits),
                                     std::chars_format::general, digits)
                           .ptr};
}

}  // namespace

void compute(const Step& step) {
  const int first = first_lane(step.lanes);
  const int count = std::bit_width(step.lanes) - first;
  std::array<const u64*, 3> operands{};
  LaneMask tainted = 0;
  for (int i = 0; i < step.operand_count(); ++i) {
    operands[i] = &step.operand(i).bits[first];
    tainted |= step.operand(i).tainted;
  }
  Register& result = step.result();
  if (step.lanes >> static_cast<u32>(first) == low_bits(count)) {
    ir::evaluate(step.instruction.arithmetic, operands,
                 std::span(result.bits).subspan(first, count));
  } else {
    std::array<u64, warp_size> all{};
    ir::evaluate(step.instruction.arithmetic, operands, std::span(all).subspan(first, count));
    for (const int lane : EachLane(step.lanes)) {
      result.bits[lane] = all[lane];
    }
  }
  result.tainted &= ~step.lanes;
  for (const int lane : EachLane(tainted & step.lanes)) {
    result.set_taint(lane, result_taint(step, lane));
  }
}

void check_index(const Step& step) {
  const Register& indices = step.control(0);
  const Register& extents = step.control(1);
  const DType type = step.result_type();
  const u64 sign = is_signed_integer(type) ? u64{1} << (8U * size_of(type) - 1) : 0;
  for (const int lane : EachLane(step.lanes)) {
    if (indices.bits[lane] >= extents.bits[lane] || (extents.bits[lane] & sign) != 0) {
      report_index(step, lane, step.get<ir::Text>().text, ir::to_integer(type, indices.bits[lane]),
                   ir::to_integer(type, extents.bits[lane]));
    }
  }
  step.result().assign(step.lanes, indices);
}

void declare(const Step& step) {
  const auto id = step.get<ir::VariableId>();
  const ir::Variable& variable = step.machine.kernel[id];
  const Taint taint =
      Taint::whole(size_of(variable.type), step.checks() ? Origin::never_written : Origin::none);
  const u32 first = step.machine.code.variables[ir::index(id)].first;
  for (Register& element : std::span(step.warp.variables).subspan(first, variable.length)) {
    element.taint_lanes(step.lanes, taint);
  }
}

void read_variable(const Step& step) {
  const auto id = step.get<ir::VariableId>();
  const ir::Variable& variable = step.machine.kernel[id];
  const u32 first = step.machine.code.variables[ir::index(id)].first;
  Register& result = step.result();
  for_each_index(step, variable.name, variable.length, [&](LaneMask lanes, u32 index) {
    note_register_access(step, first_lane(lanes), index, false);
    result.assign(lanes, step.warp.variables[first + index]);
    for (const int lane : EachLane(result.tainted & lanes)) {
      if (result.taints[lane].origin == Origin::never_written) {
        result.taints[lane] =
            trace(step.machine, result.taints[lane], step.event(lane_bit(lane)), id, index);
      }
    }
  });
}

void write_variable(const Step& step) {
  const auto id = step.get<ir::VariableId>();
  const ir::Variable& variable = step.machine.kernel[id];
  const VariableLayout layout = step.machine.code.variables[ir::index(id)];
  const Register& value = step.operand(1);
  int& changed_depth = step.lane_group.spin.changed_depth;
  for_each_index(step, variable.name, variable.length, [&](LaneMask lanes, u32 index) {
    note_register_access(step, first_lane(lanes), index, true);
    Register& element = step.warp.variables[layout.first + index];
    if (layout.loop_depth < std::min(changed_depth, step.instruction.loop_depth)) {
      for (const int lane : EachLane(lanes)) {
        changed_depth = element.bits[lane] != value.bits[lane] ? layout.loop_depth : changed_depth;
      }
    }
    element.assign(lanes, value);
  });
}

void read_table(const Step& step) {
  const ir::Table& table = step.machine.kernel[step.get<ir::TableId>()];
  for_each_index(step, table.name, std::ssize(table.elements), [&](LaneMask lanes, u32 index) {
    step.result().fill(lanes, table.elements[index]);
  });
}

void shuffle(const Step& step) {
  const Register& value = step.operand(0);
  const Register& amounts = step.control(1);
  const Taint absent = Taint::whole(4, step.checks() ? Origin::never_written : Origin::none);
  for (const int lane : EachLane(step.lanes)) {
    const int source = shuffle_source(step.get<ir::ShuffleMode>(), lane, amounts.bits[lane]);
    const bool exists = (step.lanes & lane_bit(source)) != 0;
    step.result().set(lane, value.bits[source], exists ? value.taint(source) : absent);
  }
}

void ballot(const Step& step) {
  const Register& votes = step.operand(0);
  LaneMask set = 0;
  Taint taint;
  for (const int lane : EachLane(step.lanes)) {
    set |= votes.bits[lane] != 0 ? lane_bit(lane) : 0;
    taint = taint | votes.taint(lane).moved_up(lane / 8);
  }
  step.result().fill(step.lanes, set);
  step.result().taint_lanes(step.lanes, taint);
}

void print(const Step& step) {
  constexpr std::size_t most_bytes = std::size_t{1} << 24U;
  std::string& printed = step.machine.simulation.verdict.printed;
  if (printed.size() > most_bytes) {
    step.machine.simulation.note_gap("what was printed after the first 16 MiB was dropped");
    return;
  }
  for (const int lane : EachLane(step.lanes)) {
    std::string_view text = step.get<ir::Text>().text;
    for (int i = 0; i < step.operand_count(); ++i) {
      const Taint taint = step.operand(i).taint(lane);
      if (taint.origin > Origin::skipped) {
        report_taint(step.machine, step.event(lane_bit(lane)), taint, "a print");
      }
      const std::size_t hole = std::min(text.find("{}"), text.size());
      printed += text.substr(0, hole);
      printed += taint ? "?" : format_value(step.operand_type(i), step.operand(i).bits[lane]);
      text.remove_prefix(std::min(hole + 2, text.size()));
    }
    printed += concat(text, '\n');
  }
}

void check_assertion(const Step& step) {
  const Register& holds = step.control(0);
  for (const int lane : EachLane(step.lanes)) {
    if (holds.bits[lane] == 0) {
      report(step.machine, {.hazard = Hazard::failed_assertion,
                            .what = step.get<ir::Text>().text,
                            .remedy = "correct the input or the code that breaks the assertion",
                            .event = step.event(lane_bit(lane))});
    }
  }
}

void run_inline_ptx(const Step& step) {
  const auto& meaning = step.get<ir::InlinePtx>().meaning;
  if (!meaning) {
    Simulation& simulation = step.machine.simulation;
    simulation.note_gap(
        concat("inline PTX without a meaning was skipped at ",
               simulation.program.locations.describe(step.instruction.operation->location)));
  }
  std::vector<u64> inputs(step.operand_count());
  std::vector<u64> outputs(step.result_count());
  for (const int lane : EachLane(step.lanes)) {
    Origin origin = meaning ? Origin::none : Origin::skipped;
    for (int i = 0; i < step.operand_count(); ++i) {
      inputs[i] = step.operand(i).bits[lane];
      origin = std::max(origin, step.operand(i).taint(lane).origin);
    }
    if (meaning) {
      (*meaning)(inputs, outputs);
    }
    for (int i = 0; i < step.result_count(); ++i) {
      const int size = size_of(step.result_type(i));
      step.result(i).set(lane, outputs[i] & (~u64{0} >> (64U - 8U * size)),
                         Taint::whole(size, origin));
    }
  }
}

}  // namespace cubist::sim
