// Loops, jumps, barriers and debugging.
module;
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist {

using detail::record;
using detail::recorder;
using ir::Opcode;

Value<bool> Scope::matches(const Index& selector, i64 label, bool repeats) {
  const CallSite site{selector.here};
  if (repeats) {
    refuse("this switch_ has the label ", label, " twice, so its second case would never run");
  }
  if (!selector.staged) {
    return selector.host == label;
  }
  const detail::AnyValue wanted = detail::AnyValue::integer(selector.staged->type, label);
  return Value<bool>{detail::compute(Opcode::equal, DType::boolean, {*selector.staged, wanted})};
}

void Scope::loop(detail::Body body, Here here) {
  const CallSite site{here};
  recorder().open(Opcode::loop, {});
  const int depth = recorder().depth();
  site.call_back(body);
  recorder().check_blocks_closed(depth);
  recorder().close();
}

void Scope::while_(FunctionRef<Value<bool>()> condition, detail::Body body, Here here) {
  loop(
      [&] {
        if_(!condition(), [&] { break_(here); }, here);
        body();
      },
      here);
}

void Scope::break_(Here here) {
  const CallSite site{here};
  recorder().check_outside_switch();
  recorder().check_inside_loop("s.break_()");
  record(Opcode::break_loop);
}

void Scope::continue_(Here here) {
  const CallSite site{here};
  recorder().check_inside_loop("s.continue_()");
  record(Opcode::continue_loop);
}

void Scope::return_(Here here) {
  const CallSite site{here};
  if (!recorder().exit_hooks.empty()) {
    refuse(
        "s.return_() would skip the wait that a multicast ring puts at the kernel's end; "
        "put what follows in an s.if_() instead");
  }
  record(Opcode::exit);
}

void Scope::sync_warp(Here here) {
  const CallSite site{here};
  record(Opcode::warp_sync);
}

void Scope::sync_block(Here here) {
  const CallSite site{here};
  record(Opcode::barrier_sync, {Value<i32>{0}.any()});
}

void Scope::sync_cluster(Here here) {
  const CallSite site{here};
  if (cluster_size() == 1) {
    sync_block();
    return;
  }
  cluster_arrive();
  cluster_wait();
}

void Scope::cluster_arrive(MemoryOrder order, Here here) {
  const CallSite site{here};
  record(Opcode::cluster_arrive, {},
         ir::MemoryAccess{.order = order, .scope = MemoryScope::cluster});
}

void Scope::cluster_wait(Here here) {
  const CallSite site{here};
  record(Opcode::cluster_wait);
}

NamedBarriers Scope::named_barriers(int count, int threads, Here here) {
  const CallSite site{here};
  int& used = recorder().named_barriers;
  if (threads <= 0 || threads % warp_size != 0) {
    refuse("a named barrier is for whole warps, so ", threads, " threads will not do");
  }
  if (count < 1 || used + count > Target::named_barriers) {
    refuse("a block has ", Target::named_barriers - 1, " named barriers; ", used - 1,
           " are taken, and this asks for ", count, ". mbarriers have no such limit");
  }
  used += count;
  return {used - count, count, threads};
}

NamedBarrier Scope::named_barrier(int threads, Here here) {
  return named_barriers(1, threads, here)[0];
}

MBarriers Scope::mbarriers(const LocatedText& name, int count, int arrivals) {
  const CallSite site{name.here};
  const InOut<u64> storage = aligned_shared<u64>(name.text, 8, count);
  detail::KernelRecorder& kernel = recorder();
  kernel.barriers.push_back({.first = std::get<Address>(storage.any().storage).any(),
                             .count = count,
                             .arrivals = arrivals,
                             .location = detail::Expansion::current().location()});
  return {storage, static_cast<int>(kernel.barriers.size()) - 1};
}

void Scope::shrink_registers(int count, Here here) {
  const CallSite site{here};
  record(Opcode::set_registers, {}, ir::RegisterBudget{.count = count, .grows = false});
}

void Scope::grow_registers(int count, Here here) {
  const CallSite site{here};
  record(Opcode::set_registers, {}, ir::RegisterBudget{.count = count, .grows = true});
}

void Scope::print_values(const std::string& format, const std::vector<detail::AnyValue>& values) {
  recorder().record(Opcode::print, values, {}, ir::Text{format});
}

void Scope::assert_(const Value<bool>& condition, const LocatedText& message) {
  const CallSite site{message.here};
  record(Opcode::assertion, {condition.any()}, ir::Text{message.text});
}

}  // namespace cubist
