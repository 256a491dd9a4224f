module;
#include <algorithm>
#include <cstddef>
#include <iterator>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

std::string parameter_name(const ir::Plan& plan, const ir::Expression& source) {
  switch (source.kind) {
    case ir::ExpressionKind::address:
    case ir::ExpressionKind::scalar:
      return plan.arguments[source.argument].name;
    case ir::ExpressionKind::extent:
      return concat(plan.arguments[source.argument].name, "_extent", source.axis);
    case ir::ExpressionKind::stride:
      return concat(plan.arguments[source.argument].name, "_stride", source.axis);
    case ir::ExpressionKind::workspace:
      return "workspace";
    default:
      return "size";
  }
}

void append(ir::Region& to, ir::Region from) {
  std::ranges::move(from, std::back_inserter(to));
}

}  // namespace

KernelRecorder::KernelRecorder(Expansion& expansion, std::string name)
    : kernel{.name = std::move(name)}, expansion_(&expansion), serial_(next_serial()) {
  blocks_.push_back({.serial = serial_});
}

std::vector<AnyValue> KernelRecorder::record(ir::Opcode opcode, std::span<const AnyValue> operands,
                                             std::span<const DType> result_types,
                                             ir::Attributes attributes, int levels_up) {
  ir::Operation operation = start(opcode, operands, std::move(attributes));
  std::vector<AnyValue> results;
  results.reserve(result_types.size());
  for (const DType type : result_types) {
    results.push_back(add_result(operation, type));
  }
  check(operation);
  if (observer) {
    observer(operation);
  }
  blocks_[depth() - levels_up].operations.push_back(std::move(operation));
  return results;
}

std::optional<AnyValue> KernelRecorder::open(ir::Opcode opcode, std::span<const AnyValue> operands,
                                             ir::Attributes attributes) {
  if (depth() == max_nesting) {
    refuse("staged blocks are nested more than ", max_nesting,
           " deep; a staged condition cannot end a C++ recursion, so use a loop");
  }
  ir::Operation owner = start(opcode, operands, std::move(attributes));
  blocks_.push_back({.serial = next_serial(), .owner = std::move(owner)});
  if (opcode != ir::Opcode::for_loop) {
    return std::nullopt;
  }
  return add_result(blocks_.back().owner, operands.front().type);
}

void KernelRecorder::open_else() {
  note_escaped_handles();
  Block& block = blocks_.back();
  block.owner.regions.push_back(block.take_operations());
  block.serial = next_serial();
}

void KernelRecorder::close() {
  if (!expansion_->pending_error.empty()) {
    throw ExpansionError(expansion_->pending_error);
  }
  note_escaped_handles();
  ir::Operation owner = std::move(blocks_.back().owner);
  owner.regions.push_back(blocks_.back().take_operations());
  if (owner.opcode == ir::Opcode::branch) {
    owner.regions.resize(2);
  }
  blocks_.pop_back();
  check(owner);
  blocks_.back().operations.push_back(std::move(owner));
}

void KernelRecorder::check_inside_loop(const char* statement) const {
  for (std::size_t depth = blocks_.size(); depth-- > 0;) {
    const auto& block = blocks_[depth];
    if (block.unrolled_loops > 0) {
      refuse(statement, " cannot leave a loop that is unrolled at expansion; use .unroll(n)");
    }
    if (block.no_jumps != nullptr) {
      refuse(statement, " cannot be used here: ", block.no_jumps);
    }
    if (block.owner.opcode == ir::Opcode::for_loop || block.owner.opcode == ir::Opcode::loop) {
      return;
    }
  }
  refuse(statement, " is outside any staged loop; to end the thread, use s.return_()");
}

void KernelRecorder::check_outside_switch() const {
  for (std::size_t depth = blocks_.size(); depth-- > 0;) {
    const auto& block = blocks_[depth];
    if (block.switches > 0) {
      refuse(
          "s.break_() in a case of s.switch_() would leave the loop around it, where C++'s break "
          "leaves the switch. A case needs no break; to leave the loop, use s.if_() outside the "
          "switch");
    }
    if (block.owner.opcode == ir::Opcode::for_loop || block.owner.opcode == ir::Opcode::loop) {
      return;
    }
  }
}

void KernelRecorder::at_entry(FunctionRef<void()> body) {
  std::vector<Block> suspended = std::exchange(blocks_, {});
  blocks_.push_back({.serial = serial_});
  const auto resume = [&] { blocks_ = std::move(suspended); };
  try {
    body();
  } catch (...) {
    resume();
    throw;
  }
  append(entry_, blocks_.front().take_operations());
  resume();
}

ir::VariableId KernelRecorder::declare(ir::Variable variable, int levels_up) {
  const auto id = static_cast<ir::VariableId>(kernel.variables.size());
  kernel.variables.push_back(std::move(variable));
  variable_origins_.push_back(origin_here(levels_up));
  record(ir::Opcode::declare, {}, {}, id, levels_up);
  return id;
}

void KernelRecorder::check_visible(ir::VariableId variable, u32 kernel_serial) const {
  check_kernel(kernel_serial, true);
  check_open(variable_origins_[ir::index(variable)], true);
}

void KernelRecorder::check_kernel(u32 kernel_serial, bool is_variable) const {
  if (kernel_serial != serial_) {
    refuse(is_variable ? "this variable belongs to" : "this value was made in",
           " another kernel; pass data on through a workspace tensor");
  }
}

void KernelRecorder::check_open(const Origin& origin, bool is_variable) const {
  if (!is_open(origin)) {
    refuse(is_variable ? "the variable declared at " : "the value made at ",
           expansion_->program.locations.describe(origin.location),
           " is used after its staged block has ended; ",
           is_variable ? "declare it before the block"
                       : "assign it to a Var declared before the block, or return it from s.if_()");
  }
}

Mark KernelRecorder::mark() {
  Block& block = blocks_.back();
  block.insertions.push_back({.position = block.operations.size()});
  return {.kernel = serial_,
          .block = block.serial,
          .depth = depth(),
          .insertion = static_cast<int>(block.insertions.size()) - 1,
          .location = static_cast<u32>(expansion_->location())};
}

void KernelRecorder::check_mark(const Mark& mark, bool is_variable) const {
  check_kernel(mark.kernel, is_variable);
  check_open({.block_serial = mark.block,
              .depth = static_cast<std::size_t>(mark.depth),
              .location = ir::LocationId{mark.location}},
             is_variable);
}

void KernelRecorder::record_at(const Mark& mark, FunctionRef<void()> body) {
  const auto kept = static_cast<std::size_t>(mark.depth) + 1;
  std::vector<Block> inner{std::make_move_iterator(blocks_.begin() + mark.depth + 1),
                           std::make_move_iterator(blocks_.end())};
  blocks_.resize(kept);
  ir::Region recorded = std::exchange(blocks_.back().operations, {});
  const auto resume = [&] {
    blocks_.resize(kept);
    Block& block = blocks_.back();
    append(block.insertions[mark.insertion].operations,
           std::exchange(block.operations, std::move(recorded)));
    std::ranges::move(inner, std::back_inserter(blocks_));
  };
  try {
    body();
  } catch (...) {
    resume();
    throw;
  }
  resume();
}

ir::Region KernelRecorder::Block::take_operations() {
  if (insertions.empty()) {
    return std::exchange(operations, {});
  }
  ir::Region all;
  auto insertion = insertions.begin();
  for (std::size_t position = 0; position <= operations.size(); ++position) {
    for (; insertion != insertions.end() && insertion->position == position; ++insertion) {
      append(all, std::move(insertion->operations));
    }
    if (position < operations.size()) {
      all.push_back(std::move(operations[position]));
    }
  }
  operations.clear();
  insertions.clear();
  return all;
}

bool KernelRecorder::is_inside_loop() const {
  return std::ranges::any_of(blocks_, [](const Block& block) {
    return block.owner.opcode == ir::Opcode::for_loop || block.owner.opcode == ir::Opcode::loop;
  });
}

int KernelRecorder::tensor_map_index(const ir::TensorMapRecipe& recipe) {
  const auto found = std::ranges::find(launch.tensor_maps, recipe);
  const auto position = static_cast<int>(found - launch.tensor_maps.begin());
  if (found == launch.tensor_maps.end()) {
    launch.tensor_maps.push_back(recipe);
  }
  return position;
}

int KernelRecorder::count_in_block(ir::Opcode opcode) const {
  return static_cast<int>(
      std::ranges::count(blocks_.back().operations, opcode, &ir::Operation::opcode));
}

bool KernelRecorder::has_open_block(u32 serial) const {
  return std::ranges::find(blocks_, serial, &Block::serial) != blocks_.end();
}

AnyValue KernelRecorder::loop_counter() const {
  const auto loop = std::find_if(blocks_.rbegin(), blocks_.rend(), [](const Block& block) {
    return block.owner.opcode == ir::Opcode::for_loop;
  });
  if (loop == blocks_.rend()) {
    return AnyValue::constant(DType::i32, 0);
  }
  const ir::ValueId id = loop->owner.results.front();
  return {.kind = AnyValue::Kind::result,
          .type = kernel[id].type,
          .owner = serial_,
          .payload = ir::index(id)};
}

void KernelRecorder::check_blocks_closed(int expected_depth) const {
  if (depth() != expected_depth || !expansion_->pending_error.empty()) {
    refuse("a staged block is still open here; an exception must not be caught inside a kernel");
  }
}

void KernelRecorder::seal() {
  check_blocks_closed(0);
  if (!escape_.empty()) {
    throw ExpansionError(escape_);
  }
  kernel.body = std::move(entry_);
  append(kernel.body, blocks_.front().take_operations());
}

ir::Operation KernelRecorder::start(ir::Opcode opcode, std::span<const AnyValue> operands,
                                    ir::Attributes attributes) {
  expansion_->count_operation();
  ir::Operation operation{
      .opcode = opcode, .attributes = std::move(attributes), .location = expansion_->location()};
  operation.operands.reserve(operands.size());
  for (const AnyValue& operand : operands) {
    operation.operands.push_back(resolve(operand));
  }
  return operation;
}

void KernelRecorder::check(const ir::Operation& operation) const {
  if (const auto fault = ir::find_fault(expansion_->program.target, kernel, launch, operation)) {
    refuse(*fault);
  }
}

ir::ValueId KernelRecorder::resolve(const AnyValue& value) {
  if (value.kind == AnyValue::Kind::constant) {
    const auto [entry, is_new] = constants_.try_emplace({value.type, value.payload});
    if (is_new) {
      entry->second = kernel.add_constant(value.type, value.payload);
    }
    return entry->second;
  }
  if (value.kind == AnyValue::Kind::from_plan) {
    return parameter(value);
  }
  check_kernel(value.owner, false);
  check_open(value_origins_[value.payload], false);
  return static_cast<ir::ValueId>(value.payload);
}

ir::ValueId KernelRecorder::parameter(const AnyValue& value) {
  if (value.owner != expansion_->serial()) {
    refuse("this value is an argument of another program");
  }
  const auto [entry, is_new] = parameters_.try_emplace({value.type, value.payload});
  if (is_new) {
    const auto source = static_cast<ir::ExpressionId>(value.payload);
    const ir::Plan& plan = expansion_->program.plan;
    entry->second = kernel.add_value(value.type);
    kernel.values.back().name = parameter_name(plan, plan[source]);
    kernel.parameters.push_back(entry->second);
    launch.parameters.push_back(source);
  }
  return entry->second;
}

AnyValue KernelRecorder::add_result(ir::Operation& operation, DType type) {
  const ir::ValueId id = kernel.add_value(type);
  operation.results.push_back(id);
  value_origins_.resize(kernel.values.size());
  value_origins_.back() = origin_here();
  return {.kind = AnyValue::Kind::result, .type = type, .owner = serial_, .payload = ir::index(id)};
}

KernelRecorder::Origin KernelRecorder::origin_here(int levels_up) const {
  const std::size_t level = depth() - levels_up;
  return {
      .block_serial = blocks_[level].serial, .depth = level, .location = expansion_->location()};
}

bool KernelRecorder::is_open(const Origin& origin) const {
  return origin.depth < blocks_.size() && blocks_[origin.depth].serial == origin.block_serial;
}

}  // namespace cubist::detail
