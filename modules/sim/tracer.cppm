// Records waits, arrivals, copies and tensor-core operations in `Verdict::events`. It changes
// no state, so a seed gives the same run with a trace as without.
module;
#include <array>
#include <cstddef>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.sim:tracer;

import cubist.ir;
import cubist.sim.verdict;
import :machine;
import :operations;
import :reports;

namespace cubist::sim {

class Tracer {
 public:
  explicit Tracer(Machine& machine)
      : machine_(&machine), events_(&machine.simulation.verdict.events) {}
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;

  /// Events that a hazard left open are closed at the end of the run.
  ~Tracer() {
    for (Event& event : *events_) {
      event.last_step = event.last_step == unfinished ? now() + 1 : event.last_step;
    }
  }

  /// In place of `execute`.
  Status watch(const Step& step) {
    const Kind kind = kind_of(step);
    const std::optional<std::size_t> event = kind == Kind::none ? std::nullopt : open(step, kind);
    const std::size_t earlier_completions = machine_->completions.size();
    const Status status = execute(step);
    if (status == Status::blocked || status == Status::stayed) {
      return status;
    }
    for (std::size_t i = earlier_completions; i < machine_->completions.size(); ++i) {
      machine_->completions[i].trace_index = event;
    }
    follow(step, kind, event);
    return status;
  }

  void note_completed(const Completion& completion) {
    close(completion.trace_index, now());
    if (completion.arriver != nullptr) {
      close_finished(*completion.arriver, now());
    }
  }

 private:
  using Opcode = ir::Opcode;

  static constexpr std::size_t most_events = 100'000;
  static constexpr u64 unfinished = std::numeric_limits<u64>::max();

  /// What ends an operation.
  enum class Kind : u8 { none, immediate, wait, completes_on_barrier, joins_group };

  /// A copy or a wgmma that a wait for its group will end.
  struct PendingOp {
    Opcode opcode;
    u32 serial;  ///< in its warp's queue
  };

  struct WarpState {
    std::map<Position, std::size_t> waits;
    std::map<std::size_t, PendingOp> pending_ops;

    /// The last event, while more of the same operation and line would lengthen it.
    std::optional<std::size_t> run;
    const ir::Operation* run_start = nullptr;
  };

  static Kind kind_of(const Step& step) {
    switch (step.instruction.opcode) {
      case Opcode::barrier_arrive:
      case Opcode::cluster_arrive:
      case Opcode::mbarrier_arrive:
      case Opcode::mbarrier_arrive_expect:
      case Opcode::mma_sync:
        return Kind::immediate;
      case Opcode::barrier_sync:
      case Opcode::cluster_wait:
      case Opcode::mbarrier_wait:
      case Opcode::mbarrier_wait_token:
      case Opcode::copy_async_wait:
      case Opcode::bulk_wait:
      case Opcode::wgmma_wait:
      case Opcode::set_registers:
        return Kind::wait;
      case Opcode::bulk_load:
      case Opcode::tma_load:
      case Opcode::copy_async_arrive:
        return Kind::completes_on_barrier;
      case Opcode::copy_async:
      case Opcode::bulk_store:
      case Opcode::tma_store:
        return Kind::joins_group;
      case Opcode::wgmma:
        return step.warp.index % warps_per_warpgroup == 0 ? Kind::joins_group : Kind::none;
      default:
        return Kind::none;
    }
  }

  static std::string shared_object(const Step& step, int operand, bool with_element) {
    const u64 address = step.operand(operand).bits[first_lane(step.lanes)];
    const Place place{.block = &step.block, .address = address & low_bits(rank_shift)};
    const Element element = element_at(step.machine, place);
    const std::string name = with_element ? describe(element) : element.buffer;
    const int rank = static_cast<int>(address >> rank_shift) - 1;
    return rank < 0 || rank == step.block.rank
               ? name
               : concat(name, " of block ", step.block.index - step.block.rank + rank);
  }

  static std::string object_of(const Step& step) {
    switch (step.instruction.opcode) {
      case Opcode::barrier_arrive:
      case Opcode::barrier_sync:
        return concat("barrier ", step.operand(0).bits[first_lane(step.lanes)]);
      case Opcode::mbarrier_arrive:
      case Opcode::mbarrier_arrive_expect:
      case Opcode::mbarrier_wait:
      case Opcode::mbarrier_wait_token:
      case Opcode::copy_async_arrive:
        return shared_object(step, 0, true);
      case Opcode::tma_load:
        return shared_object(step, 1, true);
      case Opcode::bulk_load:
        return shared_object(step, 3, true);
      case Opcode::copy_async:
      case Opcode::tma_store:
        return shared_object(step, 0, false);
      case Opcode::bulk_store:
        return shared_object(step, 1, false);
      default:
        return {};
    }
  }

  static const CopyQueue& copies_of(const Warp& warp, Opcode opcode) {
    return opcode == Opcode::copy_async ? warp.async_copies : warp.bulk_stores;
  }

  static bool has_finished(const Warp& warp, const PendingOp& pending_op) {
    if (pending_op.opcode == Opcode::wgmma) {
      return warp.products.awaited >= pending_op.serial;
    }
    const std::vector<Transfer>& pending = copies_of(warp, pending_op.opcode).pending;
    return pending.empty() || pending.front().event.epoch.time > pending_op.serial;
  }

  [[nodiscard]] u64 now() const {
    return machine_->simulation.verdict.coverage.steps + machine_->steps;
  }

  /// The event that the step is a part of, unless the trace is full.
  std::optional<std::size_t> open(const Step& step, Kind kind) {
    WarpState& state = warps_[step.warp.serial];
    const ir::Operation& operation = *step.instruction.operation;
    if (const auto wait = state.waits.find(step.position); wait != state.waits.end()) {
      return wait->second;
    }
    if (events_->size() > most_events) {
      return std::nullopt;
    }
    std::string object = object_of(step);
    if (state.run && state.run_start->opcode == operation.opcode &&
        state.run_start->location == operation.location &&
        (*events_)[*state.run].object == object) {
      (*events_)[*state.run].last_step = unfinished;
      return state.run;
    }
    const std::optional<std::size_t> event = add(step, kind, std::move(object));
    const bool repeats = operation.opcode == Opcode::mma_sync ||
                         operation.opcode == Opcode::wgmma ||
                         operation.opcode == Opcode::copy_async;
    state.run = repeats ? event : std::nullopt;
    state.run_start = &operation;
    if (event && kind == Kind::wait) {
      state.waits[step.position] = *event;
    }
    return event;
  }

  std::optional<std::size_t> add(const Step& step, Kind kind, std::string object) {
    Event& event = events_->emplace_back(
        Event{.kernel = machine_->kernel.name,
              .site = site_of(*machine_, step.event()),
              .object = std::move(object),
              .asynchronous = kind == Kind::completes_on_barrier || kind == Kind::joins_group,
              .first_step = now(),
              .last_step = unfinished});
    if (events_->size() <= most_events) {
      return events_->size() - 1;
    }
    event.site.operation = "trace_limit";
    event.object = concat("events after the first ", most_events, " are left out");
    event.asynchronous = false;
    return std::nullopt;
  }

  void close(std::optional<std::size_t> event, u64 step) {
    if (event) {
      (*events_)[*event].last_step = step;
    }
  }

  void close_finished(const Warp& warp, u64 step) {
    if (const auto state = warps_.find(warp.serial); state != warps_.end()) {
      std::erase_if(state->second.pending_ops, [&](const auto& entry) {
        const bool finished = has_finished(warp, entry.second);
        close(finished ? std::optional(entry.first) : std::nullopt, step);
        return finished;
      });
    }
  }

  /// After a step: closes the events that it completed.
  void follow(const Step& step, Kind kind, std::optional<std::size_t> event) {
    const Opcode opcode = step.instruction.opcode;
    const Warp& warp = step.warp;
    const u64 end = now() + 1;
    if (kind == Kind::immediate) {
      close(event, end);
    } else if (kind == Kind::wait) {
      close(event, end);
      warps_[warp.serial].waits.erase(step.position);
      close_finished(warp, end);
    } else if (kind == Kind::joins_group && event) {
      warps_[warp.serial].pending_ops[*event] = {
          opcode, opcode == Opcode::wgmma ? warp.products.issued : copies_of(warp, opcode).issued};
    } else if (opcode == Opcode::wgmma_commit || opcode == Opcode::copy_async_commit) {
      warps_[warp.serial].run.reset();
    } else if (opcode == Opcode::exit && warp.lane_groups.size() == 1) {
      for (const auto& [never_awaited, pending_op] : warps_[warp.serial].pending_ops) {
        close(never_awaited, end);
      }
      warps_.erase(warp.serial);
    }
  }

  Machine* machine_;
  std::vector<Event>* events_;
  std::map<u32, WarpState> warps_;  ///< by serial number, until they end
};

}  // namespace cubist::sim
