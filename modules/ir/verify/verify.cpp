// The rules that span operations: scopes, and a kernel's limits.
module;
#include <algorithm>
#include <bit>
#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <variant>
#include <vector>

module cubist.ir;

import :rules;

namespace cubist::ir {
namespace {

using detail::concat;

Fault find_size_fault(const Target& target, const Kernel& kernel) {
  if (kernel.block_size < 1 || kernel.block_size > Target::max_block_size) {
    return fault("a block has 1 to ", Target::max_block_size, " threads, not ", kernel.block_size);
  }
  if (kernel.cluster_size < 1 || kernel.cluster_size > Target::max_cluster_size) {
    return fault("a cluster has 1 to ", Target::max_cluster_size, " blocks, not ",
                 kernel.cluster_size);
  }
  if (kernel.cluster_size > 1 && !target.has(Feature::clusters)) {
    return fault("it has clusters of ", kernel.cluster_size, " blocks, but ", name_of(target),
                 " lacks the feature 'clusters'");
  }
  const int resident = target.threads_per_sm / kernel.block_size;
  if (kernel.blocks_per_sm < 1 || kernel.blocks_per_sm > resident) {
    return fault("an SM of ", name_of(target), " holds 1 to ", resident, " blocks of ",
                 kernel.block_size, " threads, not ", kernel.blocks_per_sm);
  }
  return {};
}

std::string tabulate(const std::vector<SharedBuffer>& buffers) {
  const auto column = [](const std::string& text) {
    constexpr std::size_t width = 10;
    return std::string(width - std::min(text.size(), width - 1), ' ') + text;
  };
  std::string table = concat('\n', column("offset"), column("bytes"), "  buffer");
  for (const SharedBuffer& buffer : buffers) {
    table += concat('\n', column(concat(buffer.offset)), column(concat(buffer.bytes)), "  ",
                    buffer.name, " (", name_of(buffer.type), ')');
  }
  return table;
}

Fault find_shared_memory_fault(const Target& target, const Kernel& kernel) {
  i64 end = 0;
  for (const SharedBuffer& buffer : kernel.shared_buffers) {
    if (!std::has_single_bit(static_cast<u32>(buffer.alignment)) || buffer.alignment > 1024 ||
        buffer.alignment < 0) {
      return fault("shared buffer '", buffer.name,
                   "' needs an alignment that is a power of two up to 1024, not ",
                   buffer.alignment);
    }
    if (buffer.bytes < 0 || buffer.offset < 0 || buffer.offset % buffer.alignment != 0) {
      return fault("shared buffer '", buffer.name, "' cannot have ", buffer.bytes,
                   " bytes at offset ", buffer.offset, " with alignment ", buffer.alignment);
    }
    end = std::max(end, i64{buffer.offset} + buffer.bytes);
  }
  if (end > target.shared_bytes) {
    return fault("it needs ", end, " bytes of shared memory, but a block on ", name_of(target),
                 " has at most ", target.shared_bytes, "; use smaller tiles or fewer stages",
                 tabulate(kernel.shared_buffers));
  }
  return {};
}

Fault find_launch_fault(const Program& program, const Kernel& kernel, const Launch& launch) {
  if (launch.parameters.size() != kernel.parameters.size()) {
    return fault("it has ", kernel.parameters.size(), " parameters, but its launch passes ",
                 launch.parameters.size());
  }
  if (launch.dependent && !program.target.has(Feature::dependent_launch)) {
    return fault("its launch is dependent, but ", name_of(program.target),
                 " lacks the feature 'dependent launch'");
  }
  const Expression& grid = program.plan[launch.blocks];
  const i64 blocks = grid.kind == ExpressionKind::constant ? grid.constant : 0;
  if (blocks < 0 || blocks > std::numeric_limits<i32>::max()) {
    return fault("a grid has 0 to 2^31 - 1 blocks, not ", blocks);
  }
  if (blocks % kernel.cluster_size != 0) {
    return fault("its ", blocks, " blocks do not make whole clusters of ", kernel.cluster_size);
  }
  for (const TensorMapRecipe& map : launch.tensor_maps) {
    if (auto found = find_tensor_map_fault(program.plan, map)) {
      return fault("tensor map '", map.name, "': ", *found);
    }
  }
  return {};
}

std::size_t region_count(Opcode opcode) {
  if (opcode == Opcode::branch) {
    return 2;
  }
  return opcode == Opcode::for_loop || opcode == Opcode::loop ? 1 : 0;
}

/// Walks one kernel, keeping track of what is visible.
class KernelVerifier {
 public:
  KernelVerifier(const Program& program, std::size_t position)
      : program_(program),
        kernel_(program.kernels[position]),
        launch_(program.plan.launches[position]),
        values_(kernel_.values.size()),
        variables_(kernel_.variables.size()) {}

  void run() {
    refuse_if(find_size_fault(program_.target, kernel_));
    refuse_if(find_shared_memory_fault(program_.target, kernel_));
    refuse_if(find_launch_fault(program_, kernel_, launch_));
    for (const ValueId parameter : kernel_.parameters) {
      if (index(parameter) >= values_.size()) {
        refuse_if("a parameter is no value of this kernel");
      }
      define(parameter);
    }
    verify_region(kernel_.body);
  }

 private:
  enum class State : u8 { unmade, visible, ended };

  struct Lifetime {
    State state = State::unmade;
    LocationId start = LocationId::unknown;
  };

  void refuse_if(const Fault& found) const {
    if (!found) {
      return;
    }
    const std::string place = location_ == LocationId::unknown
                                  ? concat("kernel '", kernel_.name, '\'')
                                  : program_.locations.describe(location_);
    throw ExpansionError(concat(place, ": ", *found));
  }

  void begin(Lifetime& lifetime) {
    if (lifetime.state != State::unmade) {
      refuse_if("a value or variable is defined twice");
    }
    lifetime = {.state = State::visible, .start = location_};
    open_.push_back(&lifetime);
  }

  void end_since(std::size_t mark) {
    for (; open_.size() > mark; open_.pop_back()) {
      open_.back()->state = State::ended;
    }
  }

  void define(ValueId id) {
    if (kernel_[id].constant) {
      refuse_if("a constant cannot be a result or a parameter");
    }
    begin(values_[index(id)]);
  }

  void use(ValueId id) const {
    const Lifetime& lifetime = values_[index(id)];
    if (const auto& bits = kernel_[id].constant) {
      if (wrap_to(kernel_[id].type, static_cast<i64>(*bits)) != *bits) {
        refuse_if(fault("a constant has more bits than its type, ", name_of(kernel_[id].type)));
      }
    } else if (lifetime.state == State::unmade) {
      refuse_if("a value is used before it is made");
    } else if (lifetime.state == State::ended) {
      refuse_if(fault("a value made at ", program_.locations.describe(lifetime.start),
                      " is used after its branch or loop has ended; carry it out in a Var"));
    }
  }

  void use(VariableId id) const {
    const Lifetime& lifetime = variables_[index(id)];
    if (lifetime.state == State::unmade) {
      refuse_if(fault("variable '", kernel_[id].name, "' is used before it is declared"));
    } else if (lifetime.state == State::ended) {
      refuse_if(fault("variable '", kernel_[id].name, "', declared at ",
                      program_.locations.describe(lifetime.start),
                      ", is used after its branch or loop has ended; declare it outside"));
    }
  }

  void verify_variables(const Operation& operation) {
    if (operation.opcode == Opcode::declare) {
      begin(variables_[index(operation.get<VariableId>())]);
    } else if (operation.opcode == Opcode::read_variable ||
               operation.opcode == Opcode::write_variable) {
      use(operation.get<VariableId>());
    } else if (operation.opcode == Opcode::wgmma) {
      const auto& mma = operation.get<Wgmma>();
      use(mma.accumulator.variable);
      use(mma.a_registers.value_or(mma.accumulator).variable);
    }
  }

  [[nodiscard]] Fault find_placement_fault(const Operation& operation) const {
    const Opcode opcode = operation.opcode;
    if (operation.regions.size() != region_count(opcode)) {
      return fault(info(opcode).name, " has ", region_count(opcode), " regions, not ",
                   operation.regions.size());
    }
    if ((opcode == Opcode::break_loop || opcode == Opcode::continue_loop) && loop_depth_ == 0) {
      return fault(opcode == Opcode::break_loop ? "break" : "continue", " is outside any loop");
    }
    if ((opcode == Opcode::wgmma || opcode == Opcode::set_registers) &&
        kernel_.block_size < warpgroup_size) {
      return fault(info(opcode).name, " needs a whole warpgroup of 128 threads, but the block has ",
                   kernel_.block_size);
    }
    return {};
  }

  void verify_operation(const Operation& operation) {
    location_ = operation.location;
    refuse_if(find_fault(program_.target, kernel_, launch_, operation));
    refuse_if(find_placement_fault(operation));
    for (const ValueId operand : operation.operands) {
      use(operand);
    }
    verify_variables(operation);

    const std::size_t mark = open_.size();
    for (const ValueId result : operation.results) {
      define(result);
    }
    const int loops = region_count(operation.opcode) == 1 ? 1 : 0;
    loop_depth_ += loops;
    for (const Region& region : operation.regions) {
      verify_region(region);
    }
    loop_depth_ -= loops;
    if (operation.opcode == Opcode::for_loop) {
      end_since(mark);
    }
  }

  void verify_region(const Region& region) {
    const std::size_t mark = open_.size();
    for (const Operation& operation : region) {
      verify_operation(operation);
    }
    end_since(mark);
  }

  const Program& program_;
  const Kernel& kernel_;
  const Launch& launch_;
  std::vector<Lifetime> values_;
  std::vector<Lifetime> variables_;
  std::vector<Lifetime*> open_;
  LocationId location_ = LocationId::unknown;
  int loop_depth_ = 0;
};

}  // namespace

void verify(const Program& program) {
  Fault found = find_plan_fault(program.plan);
  if (!found && program.plan.launches.size() != program.kernels.size()) {
    found = fault("it has ", program.kernels.size(), " kernels, but ", program.plan.launches.size(),
                  " launches");
  }
  if (found) {
    throw ExpansionError(concat("program '", program.name, "': ", *found));
  }
  for (std::size_t i = 0; i < program.kernels.size(); ++i) {
    KernelVerifier(program, i).run();
  }
}

}  // namespace cubist::ir
