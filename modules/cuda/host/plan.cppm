// One program as C: its cubin, a function that computes and checks its plan, and tables for the
// rest.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.cuda:plan;

import cubist.ir;
import :text;

namespace cubist::cuda {

/// A table's definition, and how to refer to it. C has no empty arrays.
struct Table {
  std::string definition;
  std::string name = "NULL";
};

Table table(std::string_view type, const std::string& name, const std::vector<std::string>& rows) {
  if (rows.empty()) {
    return {};
  }
  std::string text = concat("\nstatic ", type, ' ', name, "[] = {\n");
  for (const std::string& row : rows) {
    text += wrapped(row, 4, 1) + ",\n";
  }
  return {text + "};\n", name};
}

template <class Number>
std::string braced(const std::vector<Number>& numbers) {
  std::vector<i64> plain;
  plain.reserve(numbers.size());
  for (const Number number : numbers) {
    plain.push_back(static_cast<i64>(number));
  }
  return plain.empty() ? "{0}" : concat('{', join(plain), '}');
}

std::string value_of(ir::ExpressionId id) {
  return concat("values[", ir::index(id), ']');
}

/// The statement that gives an expression its value.
std::string computation(const ir::Plan& plan, ir::ExpressionId id, bool is_condition) {
  const ir::Expression& expression = plan[id];
  const std::string argument = concat("arguments[", expression.argument, ']');
  const auto leaf = [&](const auto&... parts) {
    return concat(value_of(id), " = ", parts..., ';');
  };
  const auto binary = [&](std::string_view name, bool may_fail) {
    return concat("cbt_compute(sizes, ", ir::index(id), ", cbt_", name, ", ",
                  ir::index(expression.operands[0]), ", ", ir::index(expression.operands[1]), ", ",
                  may_fail ? string_literal(ir::formula_of(plan, id)) : "NULL", ");");
  };
  using enum ir::ExpressionKind;
  switch (expression.kind) {
    case constant:
      return expression.constant < 0 ? leaf("(cbt_int)", hex(expression.constant), "ULL")
                                     : leaf(expression.constant);
    case address:
      return leaf("(cbt_int)cbt_address(", argument, ".tensor)");
    case extent:
      return leaf(argument, ".tensor->extents[", expression.axis, ']');
    case stride:
      return leaf(argument, ".tensor->strides[", expression.axis, ']');
    case scalar:
      return leaf(argument, ".scalar");
    case sm_count:
      return leaf("capacity->sm_count");
    case resident_clusters:
      return leaf("capacity->resident_clusters[", expression.argument, ']');
    case workspace:
      return leaf("(cbt_int)(uintptr_t)workspace");
    case add:
      return binary("add", true);
    case subtract:
      return binary("subtract", !is_condition);
    case multiply:
      return binary("multiply", !is_condition);
    case divide:
      return binary("divide", true);
    case remainder:
      return binary("remainder", true);
    case min:
      return binary("min", false);
    case max:
      return binary(is_condition ? "either" : "max", false);
    case equal:
      return binary("equal", false);
    case less_equal:
      return binary("less_equal", false);
  }
  throw InternalError("an expression of an unknown kind");
}

std::string refusal(const ir::Check& check) {
  const std::vector<std::string_view> pieces = split(check.message, "{}");
  std::string format = format_text(pieces.front());
  std::string values;
  for (std::size_t i = 1; i < pieces.size(); ++i) {
    const bool has_value = i <= check.values.size();
    format += concat(has_value ? "%lld" : "{}", format_text(pieces[i]));
    values += has_value ? ", " + value_of(check.values[i - 1]) : "";
  }
  return concat(
      "  if (cbt_is_false(sizes, ", ir::index(check.condition), ")) {\n",
      wrapped(concat("return cbt_fail(CUBIST_BAD_ARGUMENT, ", string_literal(format), values, ");"),
              4),
      "\n  }\n");
}

/// Statements that refuse the call unless these expressions have values.
std::string needs(const std::vector<ir::ExpressionId>& ids, std::string_view indent) {
  std::string text;
  for (const ir::ExpressionId id : ids) {
    text += concat(indent, "CBT_TRY(cbt_need(sizes, ", ir::index(id), "));\n");
  }
  return text;
}

std::string bind_function(const ir::Plan& plan, const std::string& name) {
  std::string text = concat(
      "\nstatic cubist_status ", name,
      "(const struct cbt_argument* arguments,\n"
      "    const struct cbt_capacity* capacity, void* workspace, struct cbt_sizes* sizes) {\n"
      "  cbt_int* values = sizes->values;\n"
      "  (void)arguments, (void)capacity, (void)workspace, (void)values;\n"
      "  memset(sizes->causes, 0, sizeof sizes->causes);\n");
  const std::vector<bool> conditions = ir::find_conditions(plan);
  for (std::size_t i = 0; i < plan.expressions.size(); ++i) {
    text += concat("  ", computation(plan, static_cast<ir::ExpressionId>(i), conditions[i]), '\n');
  }
  std::string needed;
  for (const ir::Check& check : plan.checks) {
    text += refusal(check);
    needed += needs({check.condition}, "  ");
  }
  for (const ir::Scratch& scratch : plan.scratch) {
    needed += needs({scratch.offset, scratch.bytes}, "  ");
  }
  for (const ir::Launch& launch : plan.launches) {
    needed += concat(needs({launch.blocks}, "  "), "  if (", value_of(launch.blocks), " != 0) {\n",
                     needs(ir::inputs_of(launch), "    "), "  }\n");
  }
  return concat(text, needed, "  return CUBIST_OK;\n}\n");
}

/// The driver's CUtensorMapDataType. A type that it lacks moves as plain bits.
int driver_type(DType type) {
  constexpr int tfloat32 = 11;
  if (type == DType::tf32) {
    return tfloat32;
  }
  constexpr std::array known{DType::u8,  DType::u16, DType::u32, DType::i32, DType::u64,
                             DType::i64, DType::f16, DType::f32, DType::f64, DType::bf16};
  const auto* const found = std::ranges::find(known, type);
  return found != known.end() ? static_cast<int>(found - known.begin())
                              : std::countr_zero(static_cast<u32>(size_of(type)));
}

std::string map_row(const ir::TensorMapRecipe& map) {
  // The driver numbers swizzles and promotions from 0, each twice the one before.
  std::string row =
      concat("{.name = ", string_literal(map.name), ", .type = ", driver_type(map.type),
             ", .element_bytes = ", size_of(map.type), ", .rank = ", map.extents.size(),
             ", .swizzle = ", std::countr_zero(static_cast<u32>(map.swizzle) / 16),
             ", .promotion = ", std::bit_width(static_cast<u32>(map.l2_promotion_bytes) / 64),
             ", .fill = ", map.fills_nan ? 1 : 0, ", .address = ", ir::index(map.address),
             ", .extents = ", braced(map.extents), ", .byte_strides = ", braced(map.byte_strides),
             ", .box = ", braced(map.box), ", .element_strides = ", braced(map.element_strides));
  if (const auto& window = map.im2col) {
    row += concat(", .lower_corner = ", braced(window->lower_corner),
                  ", .upper_corner = ", braced(window->upper_corner),
                  ", .channels = ", window->channels, ", .pixels = ", window->pixels);
  }
  return row + '}';
}

std::string kernel_row(const ir::Program& program, std::size_t index, std::string_view entry_point,
                       std::size_t first_map) {
  const ir::Kernel& kernel = program.kernels[index];
  const ir::Launch& launch = program.plan.launches.at(index);
  const int sm_count = program.target.sm_count;
  const int usual_clusters = ir::resident_clusters(
      kernel, sm_count, ir::modelled_clusters(program.target, kernel, sm_count));
  return concat("{.entry_point = ", string_literal(entry_point),
                ", .block_size = ", kernel.block_size, ", .cluster_size = ", kernel.cluster_size,
                ", .shared_bytes = ", kernel.shared_bytes(),
                ", .blocks_per_sm = ", kernel.blocks_per_sm,
                ", .asks_residency = ", ir::asks_residency(program.plan, index) ? "true" : "false",
                ", .usual_clusters = ", usual_clusters,
                ", .is_dependent = ", launch.dependent ? "true" : "false",
                ", .blocks = ", ir::index(launch.blocks), ", .first_map = ", first_map,
                ", .map_count = ", launch.tensor_maps.size(),
                ", .parameter_count = ", launch.parameters.size(),
                ", .parameters = ", braced(launch.parameters), '}');
}

/// In 64-bit words, which aligns it and is quick to compile.
Table cubin_table(const std::string& name, std::string_view cubin) {
  std::vector<std::string> words;
  for (std::size_t at = 0; at < cubin.size(); at += sizeof(u64)) {
    u64 word = 0;
    std::memcpy(&word, &cubin[at], std::min(sizeof word, cubin.size() - at));
    words.push_back(hex(word));
  }
  return table("const cbt_uint", name, {join(words)});
}

/// Defines a `struct cbt_program` called `name`.
std::string program_definition(const std::string& name, const ir::Program& program,
                               const std::vector<std::string>& entry_points,
                               std::string_view cubin) {
  const ir::Plan& plan = program.plan;
  std::vector<std::string> map_rows;
  std::vector<std::string> kernel_rows;
  for (std::size_t i = 0; i < program.kernels.size(); ++i) {
    const ir::Launch& launch = plan.launches.at(i);
    kernel_rows.push_back(kernel_row(program, i, entry_points.at(i), map_rows.size()));
    for (const ir::TensorMapRecipe& map : launch.tensor_maps) {
      map_rows.push_back(map_row(map));
    }
  }
  std::vector<std::string> scratch_rows;
  scratch_rows.reserve(plan.scratch.size());
  for (const ir::Scratch& scratch : plan.scratch) {
    scratch_rows.push_back(concat("{.offset = ", ir::index(scratch.offset),
                                  ", .bytes = ", ir::index(scratch.bytes),
                                  ", .is_zeroed = ", scratch.zeroed ? "true}" : "false}"));
  }
  const Table maps = table("const struct cbt_map", name + "_maps", map_rows);
  const Table scratch = table("const struct cbt_scratch", name + "_scratch", scratch_rows);
  const Table kernels = table("struct cbt_kernel", name + "_kernels", kernel_rows);
  const Table code = cubin_table(name + "_cubin", cubin);
  const std::string architecture = name_of(program.target);
  const std::string fields =
      concat(".capability = ", program.target.compute_capability,
             ", .needs_exact_capability = ", architecture.ends_with('a') ? "true" : "false",
             ", .usual_sm_count = ", program.target.sm_count, ", .cubin = ", code.name,
             ", .bind = ", name, "_bind, .maps = ", maps.name, ", .scratch = ", scratch.name,
             ", .scratch_count = ", scratch_rows.size(), ", .kernels = ", kernels.name,
             ", .kernel_count = ", kernel_rows.size());
  return concat("\n/* ", comment_text(program.name), " for ", architecture, ". */\n",
                bind_function(plan, name + "_bind"), maps.definition, scratch.definition,
                kernels.definition, code.definition, "\nstatic struct cbt_program ", name, " = {\n",
                wrapped(fields, 4, 0), "};\n");
}

}  // namespace cubist::cuda
