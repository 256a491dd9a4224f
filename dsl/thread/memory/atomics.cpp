module;
#include <initializer_list>
#include <span>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist {
namespace {

void record_proxy_fence(ir::Space space, Here here) {
  const CallSite site{here};
  if (detail::Expansion::current().program.target.has(Feature::tma)) {
    detail::record(ir::Opcode::proxy_fence, {}, ir::MemoryAccess{.space = space});
  }
}

}  // namespace

detail::AnyValue detail::atomic(AtomicOp op, const Address& target,
                                std::initializer_list<AnyValue> operands, const Ordering& ordering,
                                Here here) {
  const CallSite site{here};
  target.check_writable();
  std::vector<AnyValue> all{target.any()};
  all.insert(all.end(), operands);
  return compute(ir::Opcode::atomic, all.back().type, all,
                 ir::Atomic{.op = op, .access = target.ordered(ordering).access()});
}

void detail::atomic_reduce(AtomicOp op, const Address& target, const Bundle& line,
                           int /*alignment*/) {
  for (int i = 0; i < line.size(); ++i) {
    atomic(op, target.plus_bytes(i * size_of(line.type())), {line.values[i]}, {}, {});
  }
}

void fence(const Ordering& ordering, Here here) {
  const CallSite site{here};
  detail::record(ir::Opcode::fence, {},
                 ir::MemoryAccess{.order = ordering.order, .scope = ordering.scope});
}

void proxy_fence(Here here) {
  record_proxy_fence(ir::Space::shared, here);
}

void global_proxy_fence(Here here) {
  record_proxy_fence(ir::Space::global, here);
}

}  // namespace cubist
