// Which register operands of wgmma need registers of their own.
//
// A wgmma reads A until the wait for its group. Device compilers erase a plain copy into A, and let
// the wgmma read the copy's source instead, which the kernel is free to write before that wait.
//
// ptxas 12.8 to 13.0 also gives a later wgmma's A the registers of one that a loop never changes,
// as if the loop had no next trip. A copy made in each trip leaves it nothing to overwrite, and
// an operand that the loop does not even assign is copied onto itself.
module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <set>
#include <utility>
#include <vector>

module cubist.cuda:in_flight;

import cubist.ir;

namespace cubist::cuda {

class InFlight {
 public:
  explicit InFlight(const ir::Kernel& kernel) : kernel_(kernel), makers_(kernel.values.size()) {
    ir::walk(kernel.body, [&](const ir::Operation& operation) {
      for (const ir::ValueId result : operation.results) {
        makers_[ir::index(result)] = &operation;
      }
      if (operation.opcode == ir::Opcode::write_variable) {
        written_[operation.get<ir::VariableId>()].push_back(operation.operands[1]);
      }
    });
    Flight flight;
    follow(kernel.body, flight);
  }

  /// Whether what was copied into the variable may be written again while a wgmma reads it.
  [[nodiscard]] bool needs_own_registers(ir::VariableId variable) const {
    return exposed_.contains(variable);
  }

  /// The operands to copy onto themselves after this wait, which ends their products.
  [[nodiscard]] std::set<ir::VariableId> renewed_after(const ir::Operation& wait) const {
    const auto found = renewed_.find(&wait);
    return found == renewed_.end() ? std::set<ir::VariableId>{} : found->second;
  }

 private:
  /// The operands that may be in flight, each with the fewest commits since a wgmma took it.
  using Flight = std::map<ir::VariableId, int>;

  /// One pass is enough: what is in flight at the end of a trip is exposed, whatever follows.
  void follow(const ir::Region& region, Flight& flight) {
    std::set<ir::VariableId> declared;
    for (const ir::Operation& operation : region) {
      if (operation.opcode == ir::Opcode::declare) {
        declared.insert(operation.get<ir::VariableId>());
      } else {
        follow(operation, flight);
      }
    }
    // A wait keeps alive only the variables that are in its scope.
    expose_if(flight, [&](ir::VariableId operand) { return declared.contains(operand); });
  }

  void follow(const ir::Operation& operation, Flight& flight) {
    const auto always = [](ir::VariableId) { return true; };
    switch (operation.opcode) {
      case ir::Opcode::wgmma: {
        const auto& mma = operation.get<ir::Wgmma>();
        if (mma.a_registers) {
          for (const auto& [other, commits] : flight) {
            overlaps_.insert(std::minmax(other, mma.a_registers->variable));
          }
          flight[mma.a_registers->variable] = 0;
        }
        return;
      }
      case ir::Opcode::wgmma_commit:
        for (auto& [operand, commits] : flight) {
          ++commits;
        }
        return;
      case ir::Opcode::wgmma_wait:
        std::erase_if(flight, [&](const auto& entry) {
          const bool ends = entry.second > operation.get<ir::GroupWait>().pending;
          if (ends) {
            endings_.emplace_back(&operation, entry.first);
          }
          return ends;
        });
        return;
      case ir::Opcode::write_variable:
        return expose_if(flight, [&](ir::VariableId operand) {
          return sources_of(operand).contains(operation.get<ir::VariableId>());
        });
      case ir::Opcode::branch:
        return follow_branch(operation, flight);
      case ir::Opcode::for_loop:
      case ir::Opcode::loop: {
        Flight trip = flight;
        const std::size_t first_ending = endings_.size();
        follow(operation.regions[0], trip);
        protect_invariants(operation, first_ending);
        expose_if(trip, always);
        return merge(flight, trip);
      }
      case ir::Opcode::break_loop:
      case ir::Opcode::continue_loop:
        return expose_if(flight, always);
      default:
        return;
    }
  }

  void follow_branch(const ir::Operation& branch, Flight& flight) {
    Flight other = flight;
    follow(branch.regions[0], flight);
    follow(branch.regions[1], other);
    merge(flight, other);
  }

  static void merge(Flight& flight, const Flight& other) {
    for (const auto& [operand, commits] : other) {
      int& fewest = flight.try_emplace(operand, commits).first->second;
      fewest = std::min(fewest, commits);
    }
  }

  void expose_if(const Flight& flight, const std::function<bool(ir::VariableId)>& is_exposed) {
    for (const auto& [operand, commits] : flight) {
      if (!exposed_.contains(operand) && is_exposed(operand)) {
        exposed_.insert(operand);
      }
    }
  }

  /// Two operands that are in flight together never share registers.
  void protect_invariants(const ir::Operation& loop, std::size_t first_ending) {
    std::set<ir::VariableId> operands;
    std::set<ir::VariableId> changed;
    ir::walk(loop.regions[0], [&](const ir::Operation& operation) {
      if (operation.opcode == ir::Opcode::write_variable) {
        changed.insert(operation.get<ir::VariableId>());
      } else if (operation.opcode == ir::Opcode::wgmma) {
        const auto& mma = operation.get<ir::Wgmma>();
        changed.insert(mma.accumulator.variable);
        if (mma.a_registers) {
          operands.insert(mma.a_registers->variable);
        }
      }
    });
    if (operands.size() < 2) {
      return;
    }
    const std::set<ir::ValueId> varying = varying_in(loop, changed);
    const auto is_invariant = [&](ir::ValueId word) { return !varying.contains(word); };
    for (const ir::VariableId operand : operands) {
      const auto may_share = [&](ir::VariableId other) {
        return other != operand && !overlaps_.contains(std::minmax(operand, other));
      };
      if (std::ranges::none_of(operands, may_share)) {
        continue;
      }
      if (!changed.contains(operand)) {
        renew(operand, first_ending);
      } else if (std::ranges::any_of(written_[operand], is_invariant)) {
        exposed_.insert(operand);
      }
    }
  }

  void renew(ir::VariableId operand, std::size_t first_ending) {
    for (std::size_t i = first_ending; i < endings_.size(); ++i) {
      if (endings_[i].second == operand) {
        renewed_[endings_[i].first].insert(operand);
      }
    }
  }

  /// The values that no compiler can move out of the loop.
  static std::set<ir::ValueId> varying_in(const ir::Operation& loop,
                                          const std::set<ir::VariableId>& changed) {
    std::set<ir::ValueId> varying{loop.results.begin(), loop.results.end()};
    const auto is_varying = [&](ir::ValueId value) { return varying.contains(value); };
    ir::walk(loop.regions[0], [&](const ir::Operation& operation) {
      const bool varies = operation.opcode == ir::Opcode::read_variable
                              ? changed.contains(operation.get<ir::VariableId>())
                              : ir::effect_of(operation) != ir::Effect::pure;
      if (varies || std::ranges::any_of(operation.operands, is_varying)) {
        varying.insert(operation.results.begin(), operation.results.end());
      }
    });
    return varying;
  }

  /// Rounding an f32 makes new bits. A compiler may see through any other arithmetic.
  [[nodiscard]] bool may_be_a_copy(const ir::Operation& operation) const {
    const bool converts =
        operation.opcode == ir::Opcode::convert || operation.opcode == ir::Opcode::pack;
    return ir::is_arithmetic(operation.opcode) &&
           !(converts && kernel_[operation.operands[0]].type == DType::f32);
  }

  /// The variables whose registers a compiler might use in place of the operand's.
  const std::set<ir::VariableId>& sources_of(ir::VariableId operand) {
    const auto [entry, is_new] = sources_.try_emplace(operand);
    std::set<ir::VariableId>& sources = entry->second;
    std::vector<ir::ValueId> pending = is_new ? written_[operand] : std::vector<ir::ValueId>{};
    std::set<ir::ValueId> seen;
    while (!pending.empty()) {
      const ir::ValueId value = pending.back();
      pending.pop_back();
      const ir::Operation* const maker = makers_[ir::index(value)];
      if (maker == nullptr || !seen.insert(value).second) {
        continue;
      }
      if (may_be_a_copy(*maker)) {
        pending.insert(pending.end(), maker->operands.begin(), maker->operands.end());
      } else if (maker->opcode == ir::Opcode::read_variable &&
                 sources.insert(maker->get<ir::VariableId>()).second) {
        const std::vector<ir::ValueId>& earlier = written_[maker->get<ir::VariableId>()];
        pending.insert(pending.end(), earlier.begin(), earlier.end());
      }
    }
    return sources;
  }

  const ir::Kernel& kernel_;
  std::vector<const ir::Operation*> makers_;
  std::map<ir::VariableId, std::vector<ir::ValueId>> written_;
  std::map<ir::VariableId, std::set<ir::VariableId>> sources_;
  std::set<std::pair<ir::VariableId, ir::VariableId>> overlaps_;
  std::vector<std::pair<const ir::Operation*, ir::VariableId>> endings_;  ///< waits, in order
  std::map<const ir::Operation*, std::set<ir::VariableId>> renewed_;
  std::set<ir::VariableId> exposed_;
};

}  // namespace cubist::cuda
