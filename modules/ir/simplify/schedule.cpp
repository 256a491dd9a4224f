// Gives operations one order, whichever order the host compiler evaluated their operands in.
//
// Operations with effects are anchors, and keep their order. Every other one floats down to the
// first anchor of its region that needs it or that it may not pass. Those that meet at one anchor
// are ordered by a post-order walk from the anchors' operands.
module;
#include <algorithm>
#include <cstddef>
#include <limits>
#include <map>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

module cubist.ir;

import :steps;

namespace cubist::ir {
namespace {

/// Counts anchors from the kernel's end, so a greater time is an earlier place.
using Time = std::size_t;

/// When each variable is next clobbered.
class VariableHazards {
 public:
  explicit VariableHazards(const Kernel& kernel)
      : kernel_(kernel), variables_(kernel.variables.size()) {
    walk(kernel.body, [&](const Operation& operation) {
      if (operation.opcode == Opcode::wgmma) {
        const auto& mma = operation.get<Wgmma>();
        variables_[index(mma.accumulator.variable)].feeds_wgmma = true;
        variables_[index(mma.a_registers.value_or(mma.accumulator).variable)].feeds_wgmma = true;
      }
    });
  }

  void note(const Operation& anchor, Time time) {
    if (anchor.opcode >= Opcode::wgmma && anchor.opcode <= Opcode::wgmma_wait) {
      wgmma_ = time;
    } else if (anchor.opcode == Opcode::write_variable) {
      Writes& writes = variables_[index(anchor.get<VariableId>())];
      const auto element = kernel_[anchor.operands[0]].constant;
      writes.any = time;
      (element ? writes.by_element[*element] : writes.unknown_element) = time;
    }
  }

  [[nodiscard]] Time limit(const Operation& read) const {
    const Writes& writes = variables_[index(read.get<VariableId>())];
    Time write = writes.any;
    if (const auto element = kernel_[read.operands[0]].constant) {
      const auto same = writes.by_element.find(*element);
      write = std::max(writes.unknown_element, same == writes.by_element.end() ? 0 : same->second);
    }
    return std::max(write, writes.feeds_wgmma ? wgmma_ : 0);
  }

 private:
  struct Writes {
    Time any = 0;
    Time unknown_element = 0;
    std::map<u64, Time> by_element;
    bool feeds_wgmma = false;
  };

  const Kernel& kernel_;
  std::vector<Writes> variables_;
  Time wgmma_ = 0;
};

class Scheduler {
 public:
  explicit Scheduler(Kernel& kernel)
      : kernel_(kernel), values_(kernel.values.size()), hazards_(kernel) {}

  void run() {
    walk(kernel_.body, [&](const Operation& operation) {
      for (const ValueId operand : operation.operands) {
        values_[index(operand)].is_used = true;
      }
    });
    walk(kernel_.body, [&](const Operation& operation) {
      if (!floats(operation)) {
        rank_operands(operation);
        return;
      }
      for (const ValueId result : operation.results) {
        values_[index(result)].unranked_maker = &operation;
      }
    });
    place(kernel_.body);
  }

 private:
  struct Value {
    bool is_used = false;
    const Operation* unranked_maker = nullptr;
    std::size_t rank = 0;
    Time needed = 0;
  };

  struct Place {
    Time anchor;
    std::size_t rank;
    Operation* operation;
  };

  /// An index check moves with the loads that use it, since C++ leaves their order open too.
  [[nodiscard]] bool floats(const Operation& operation) const {
    if (operation.opcode == Opcode::checked_index) {
      return values_[index(operation.results[0])].is_used;
    }
    return effect_of(operation) <= Effect::reads;
  }

  /// Keeps its own stack, as a chain of values can be far deeper than the call stack.
  void rank_operands(const Operation& anchor) {
    std::vector<std::pair<const Operation*, std::size_t>> path{{&anchor, 0}};
    while (!path.empty()) {
      auto& [operation, next] = path.back();
      if (next < operation->operands.size()) {
        if (const Operation* maker = values_[index(operation->operands[next++])].unranked_maker) {
          path.emplace_back(maker, 0);
        }
        continue;
      }
      ++ranked_;
      for (const ValueId result : operation->results) {
        values_[index(result)].unranked_maker = nullptr;
        values_[index(result)].rank = ranked_;
      }
      path.pop_back();
    }
  }

  /// The latest time at which a floating operation can run.
  [[nodiscard]] Time limit(const Operation& operation) const {
    if (operation.opcode == Opcode::load || operation.opcode == Opcode::checked_index) {
      return now_;
    }
    Time time = operation.opcode == Opcode::read_variable ? hazards_.limit(operation) : 0;
    for (const ValueId result : operation.results) {
      time = std::max(time, values_[index(result)].needed);
    }
    return time;
  }

  void place(Region& region) {
    std::vector<Time> anchors;
    std::vector<Place> places;
    places.reserve(region.size());
    for (std::size_t remaining = region.size(); remaining > 0; --remaining) {
      Operation& operation = region[remaining - 1];
      if (floats(operation)) {
        // A time inside a nested region stands for the anchor that holds it.
        const Time anchor = *std::ranges::lower_bound(anchors, limit(operation));
        places.push_back({anchor, values_[index(operation.results[0])].rank, &operation});
      } else {
        for (Region& nested : operation.regions) {
          place(nested);
        }
        anchors.push_back(++now_);
        hazards_.note(operation, now_);
        places.push_back({now_, std::numeric_limits<std::size_t>::max(), &operation});
      }
      for (const ValueId operand : operation.operands) {
        Time& needed = values_[index(operand)].needed;
        needed = std::max(needed, places.back().anchor);
      }
    }
    region = in_order(places);
  }

  static Region in_order(std::vector<Place>& places) {
    std::ranges::sort(places, [](const Place& a, const Place& b) {
      return a.anchor != b.anchor ? a.anchor > b.anchor : a.rank < b.rank;
    });
    Region region;
    region.reserve(places.size());
    for (const Place& place : places) {
      region.push_back(std::move(*place.operation));
    }
    return region;
  }

  Kernel& kernel_;
  std::vector<Value> values_;
  VariableHazards hazards_;
  std::size_t ranked_ = 0;
  Time now_ = 0;
};

}  // namespace

void schedule(Kernel& kernel) {
  Scheduler(kernel).run();
}

}  // namespace cubist::ir
