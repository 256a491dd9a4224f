// All that can hang or trap: waits, endless loops and checks, with or without time-outs.
module;
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.cuda:guards;

import cubist.ir;
import :body;
import :code;
import :memory;
import :prelude;
import :text;
import :threads;
import :timeouts;
import :usage;

namespace cubist::cuda {

/// A program's time-out, and the places in its kernels that can fail.
struct FaultSites {
  int timeout_ms = 0;
  std::vector<std::string> descriptions;
  std::map<std::string, std::size_t> numbers;

  std::size_t add(const std::string& description) {
    const auto [entry, is_new] = numbers.try_emplace(description, descriptions.size());
    if (is_new) {
      descriptions.push_back(description);
    }
    return entry->second;
  }
};

class Guards {
 public:
  Guards(const ir::Program& program, const ir::Kernel& kernel, const Usage& usage, Prelude& prelude,
         Names& names, Body& body, FaultSites& sites)
      : program_(program),
        kernel_(kernel),
        prelude_(prelude),
        names_(names),
        body_(body),
        sites_(sites),
        timed_(sites.timeout_ms > 0),
        meets_cluster_(timed_ && (usage.contains(ir::Opcode::cluster_arrive) ||
                                  usage.contains(ir::Opcode::cluster_wait))),
        counts_(meets_cluster_ || (timed_ && (usage.contains(ir::Opcode::barrier_sync) ||
                                              usage.contains(ir::Opcode::barrier_arrive) ||
                                              usage.contains(ir::Opcode::set_registers)))) {}

  [[nodiscard]] int shared_bytes() const {
    return counts_ ? counters_offset() + counter_bytes : kernel_.shared_bytes();
  }

  /// Adds the kernel's last parameter and its first statement, if time-outs need them.
  void start(std::vector<std::string>& parameters) {
    if (!timed_) {
      return;
    }
    define_deadlines(prelude_, sites_.timeout_ms);
    record_ = names_.claim("sites");
    parameters.push_back("u64* " + record_);
    // There is always a site, since that is how a launch knows to pass the parameter.
    exit_site_ = site("a thread timed out at its exit, with a cluster arrival not waited for");
    if (counts_) {
      start_counters();
    }
  }

  /// Precedes each way out of the kernel.
  void leave() {
    if (meets_cluster_) {
      line("leave_cluster", {counters_, concat(kernel_.cluster_size), exit_site_});
    } else if (counts_) {
      line("count_exit", {counters_});
    }
  }

  /// Without time-outs a check is a bare trap: any call makes ptxas serialise a kernel's wgmma.
  void check(const Code& condition, std::string_view failure) {
    if (timed_) {
      return line("check", {condition.text, site(failure)});
    }
    prelude_.define("check", R"(
HELPER void check(bool condition) {
  if (!condition) PER_THREAD asm volatile("trap;");
})");
    line("check", {condition.text});
  }

  void check_index(const Code& index, const Code& extent, std::string_view subject) {
    const Code in_range = prelude_.function("in_range",
                                            is_signed_integer(index.type) ? R"(
HELPER bool $name($T index, $T extent) { return index < ($S(extent) < 0 ? 0 : extent); })"
                                                                          : R"(
HELPER bool $name($T index, $T extent) { return index < extent; })",
                                            DType::boolean, {index, extent});
    check(in_range, concat("an index is out of range for ", subject));
  }

  std::string loop_head() {
    if (!timed_) {
      return "while (true)";
    }
    const std::string start = names_.claim("start");
    return concat("for (const u64 ", start, " = nanoseconds();; check_deadline(", start, ", ",
                  late("a loop"), "))");
  }

  void wait_for_mbarrier(const ir::MemoryAccess& access, ir::ValueId barrier, ir::ValueId phase) {
    if (!timed_) {
      return body_.statement(mbarrier_wait(prelude_, access, {body_[barrier], body_[phase]}));
    }
    const Code test =
        mbarrier_test(prelude_, access, {body_.settled(barrier), body_.settled(phase)});
    const std::string start = names_.claim("start");
    body_.line(concat("for (const u64 ", start, " = nanoseconds(); !", test.text,
                      ";) check_deadline(", start, ", ", late("a wait on an mbarrier"), ");"));
  }

  void meet_at_barrier(bool waits, const std::vector<Code>& operands) {
    const std::string& id = operands.front().text;
    if (!timed_) {
      body_.statement(named_barrier(prelude_, waits, operands));
    } else if (!waits) {
      line("barrier_arrive", {counters_, id, operands[1].text});
    } else if (operands.size() == 1) {
      line("block_sync", {counters_, id, late("a wait at the block's barrier")});
    } else {
      line("barrier_sync", {counters_, id, operands[1].text, late("a wait at a named barrier")});
    }
  }

  void arrive_at_cluster(MemoryOrder order) {
    if (timed_) {
      return line("cluster_arrive", {counters_});
    }
    body_.statement(cluster_arrive(prelude_, order));
  }

  void wait_for_cluster() {
    if (!timed_) {
      return body_.statement(cluster_wait(prelude_));
    }
    line("cluster_wait",
         {counters_, concat(kernel_.cluster_size), late("a wait at the cluster's barrier")});
  }

  void change_budget(const ir::RegisterBudget& budget) {
    if (timed_) {
      define_register_counters(prelude_);
    }
    if (timed_ && budget.grows) {
      line("reserve_registers", {counters_, concat(budget.count),
                                 late(concat("a wait for ", budget.count, " registers a thread"))});
    }
    body_.statement(set_registers(prelude_, budget));
    if (timed_ && !budget.grows) {
      line("return_registers", {counters_, concat(budget.count)});
    }
  }

 private:
  [[nodiscard]] int counters_offset() const { return (kernel_.shared_bytes() + 3) / 4 * 4; }

  void start_counters() {
    if (shared_bytes() > program_.target.shared_bytes) {
      throw InputError(concat("time-outs need ", counter_bytes,
                              " bytes of shared memory, but kernel '", kernel_.name,
                              "' already has ", kernel_.shared_bytes(), " of ",
                              program_.target.shared_bytes, "; shrink a buffer to debug it"));
    }
    define_counters(prelude_);
    if (meets_cluster_) {
      define_cluster_counters(prelude_);
    }
    counters_ = names_.claim("counters");
    body_.line(concat("Counters ", counters_, " = start_counters(", shared_base(prelude_).text,
                      " + ", counters_offset(), ", ", kernel_.block_size, ", ",
                      kernel_.entry_registers(), ");"));
  }

  void line(std::string_view helper, const std::vector<std::string>& arguments) {
    body_.line(concat(helper, '(', join(arguments), ");"));
  }

  /// The address that a thread marks when this happens at the current statement.
  std::string site(std::string_view event) {
    const ir::LocationId location = body_.location();
    const std::string place =
        location == ir::LocationId::unknown ? "" : program_.locations.describe(location) + ": ";
    return concat(record_, " + ",
                  sites_.add(concat(place, event, ", in kernel '", kernel_.name, '\'')));
  }

  std::string late(std::string_view wait) {
    return site(concat(wait, " timed out after ", sites_.timeout_ms, " ms"));
  }

  const ir::Program& program_;
  const ir::Kernel& kernel_;
  Prelude& prelude_;
  Names& names_;
  Body& body_;
  FaultSites& sites_;
  bool timed_;
  bool meets_cluster_;
  bool counts_;  ///< the kernel has counters in place of barriers
  std::string record_;
  std::string counters_;
  std::string exit_site_;
};

}  // namespace cubist::cuda
