// Which arrays each wgmma fence and wait pins. A pin costs the device compiler time for every
// element, and keeps the array alive, so it goes only where a product depends on it.
module;
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

module cubist.cuda:pins;

import cubist.ir;

namespace cubist::cuda {

class Pins {
 public:
  explicit Pins(const ir::Kernel& kernel)
      : points_(1), scopes_(kernel.variables.size()), searches_(kernel.variables.size()) {
    add(kernel.body, 0, {});
    for (std::size_t point = 0; point < points_.size(); ++point) {
      if (is(point, ir::Opcode::wgmma)) {
        const auto& mma = points_[point].operation->get<ir::Wgmma>();
        for (const ir::Registers array :
             {mma.accumulator, mma.a_registers.value_or(mma.accumulator)}) {
          pin_at_first_fence(array.variable);
          pin_at_fences(point, array.variable);
          pin_at_waits(point, array.variable);
        }
      }
    }
  }

  [[nodiscard]] std::set<ir::VariableId> at(const ir::Operation& fence_or_wait) const {
    const auto found = pins_.find(&fence_or_wait);
    return found == pins_.end() ? std::set<ir::VariableId>{} : found->second;
  }

 private:
  /// A node of the control-flow graph, in which only the wgmma operations appear.
  struct Point {
    const ir::Operation* operation = nullptr;  ///< null where paths meet
    std::vector<std::size_t> earlier;
    std::vector<std::size_t> later;
  };

  /// Where `continue` and `break` go.
  struct Loop {
    std::size_t head = 0;
    std::size_t end = 0;
  };

  /// The points that an array's searches have passed, each with the fewest fences or commits.
  using Visits = std::map<std::size_t, int>;
  struct Searches {
    Visits backward;
    Visits forward;
  };

  [[nodiscard]] bool is(std::size_t point, ir::Opcode opcode) const {
    return points_[point].operation != nullptr && points_[point].operation->opcode == opcode;
  }

  void link(std::size_t from, std::size_t to) {
    points_[from].later.push_back(to);
    points_[to].earlier.push_back(from);
  }

  std::size_t add_point(const std::vector<std::size_t>& earlier,
                        const ir::Operation* operation = nullptr) {
    points_.push_back({.operation = operation});
    for (const std::size_t from : earlier) {
      link(from, points_.size() - 1);
    }
    return points_.size() - 1;
  }

  /// Gives the point at which the region ends.
  std::size_t add(const ir::Region& region, std::size_t point, Loop loop) {
    std::vector<ir::VariableId> declared;
    for (const ir::Operation& operation : region) {
      if (operation.opcode == ir::Opcode::declare) {
        declared.push_back(operation.get<ir::VariableId>());
        scopes_[ir::index(declared.back())].first = points_.size();
      }
      point = add(operation, point, loop);
    }
    for (const ir::VariableId variable : declared) {
      scopes_[ir::index(variable)].second = points_.size();
    }
    return point;
  }

  std::size_t add(const ir::Operation& operation, std::size_t point, Loop loop) {
    switch (operation.opcode) {
      case ir::Opcode::wgmma_fence:
        return *fences_.insert(add_point({point}, &operation)).first;
      case ir::Opcode::wgmma:
      case ir::Opcode::wgmma_commit:
      case ir::Opcode::wgmma_wait:
        return add_point({point}, &operation);
      case ir::Opcode::branch: {
        const std::size_t taken = add(operation.regions[0], point, loop);
        const std::size_t other = add(operation.regions[1], point, loop);
        return taken == other ? taken : add_point({taken, other});
      }
      case ir::Opcode::for_loop:
      case ir::Opcode::loop: {
        const Loop inner{.head = add_point({point}), .end = add_point({})};
        if (operation.opcode == ir::Opcode::for_loop) {
          link(inner.head, inner.end);
        }
        link(add(operation.regions[0], inner.head, inner), inner.head);
        return inner.end;
      }
      case ir::Opcode::break_loop:
      case ir::Opcode::continue_loop:
        link(point, operation.opcode == ir::Opcode::break_loop ? loop.end : loop.head);
        return add_point({});
      case ir::Opcode::exit:
        return add_point({});
      default:
        return point;
    }
  }

  void pin(std::size_t point, ir::VariableId array) {
    const auto [first, end] = scopes_[ir::index(array)];
    if (first <= point && point < end) {
      pins_[points_[point].operation].insert(array);
    }
  }

  /// Goes along `edges`, with a count that `pass` updates at each point, until it gives none.
  template <class Pass>
  void search(std::size_t start, std::vector<std::size_t> Point::* edges, Visits& visits,
              const Pass& pass) {
    std::vector<std::pair<std::size_t, int>> pending{{start, 0}};
    while (!pending.empty()) {
      const auto [point, count] = pending.back();
      pending.pop_back();
      const auto [fewest, is_new] = visits.try_emplace(point, count);
      if (!is_new && fewest->second <= count) {
        continue;
      }
      fewest->second = count;
      if (const std::optional<int> next_count = pass(point, count)) {
        for (const std::size_t next : points_[point].*edges) {
          pending.emplace_back(next, *next_count);
        }
      }
    }
  }

  /// Left unpinned until a loop, an accumulator's zeros become a move each, where ptxas would clear
  /// two registers at a time.
  void pin_at_first_fence(ir::VariableId array) {
    const auto fence = fences_.lower_bound(scopes_[ir::index(array)].first);
    if (fence != fences_.end()) {
      pin(*fence, array);
    }
  }

  /// The product's own fence, and those before it since the last wait for everything: ptxas runs
  /// products one at a time if the registers of one are set up while others are in flight.
  void pin_at_fences(std::size_t product, ir::VariableId array) {
    const auto pass = [&](std::size_t point, int fences) -> std::optional<int> {
      if (is(point, ir::Opcode::wgmma_fence)) {
        pin(point, array);
        return 1;
      }
      const bool drains = is(point, ir::Opcode::wgmma_wait) && pending_at(point) == 0;
      return drains && fences > 0 ? std::nullopt : std::optional(fences);
    };
    search(product, &Point::earlier, searches_[ir::index(array)].backward, pass);
  }

  /// Each wait at which the product may be in flight.
  void pin_at_waits(std::size_t product, ir::VariableId array) {
    const auto pass = [&](std::size_t point, int commits) -> std::optional<int> {
      if (is(point, ir::Opcode::wgmma_wait)) {
        pin(point, array);
        return commits > pending_at(point) ? std::nullopt : std::optional(commits);
      }
      return commits + (is(point, ir::Opcode::wgmma_commit) ? 1 : 0);
    };
    search(product, &Point::later, searches_[ir::index(array)].forward, pass);
  }

  [[nodiscard]] int pending_at(std::size_t wait) const {
    return points_[wait].operation->get<ir::GroupWait>().pending;
  }

  std::vector<Point> points_;                                ///< in the order of the source
  std::vector<std::pair<std::size_t, std::size_t>> scopes_;  ///< each variable's range of points
  std::set<std::size_t> fences_;
  std::vector<Searches> searches_;
  std::map<const ir::Operation*, std::set<ir::VariableId>> pins_;
};

}  // namespace cubist::cuda
