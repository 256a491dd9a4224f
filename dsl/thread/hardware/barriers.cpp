module;
#include <optional>
#include <string>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist {
namespace {

using detail::AnyValue;
using detail::record;
using ir::Opcode;

const AnyValue& local(const Address& barrier) {
  return barrier.in(ir::Space::shared, "this mbarrier");
}

ir::MemoryAccess release(const Address& barrier, MemoryScope scope = MemoryScope::block) {
  return {.space = barrier.access().space, .order = MemoryOrder::release, .scope = scope};
}

ir::MemoryAccess acquire(MemoryScope scope) {
  return {.order = MemoryOrder::acquire, .scope = scope};
}

}  // namespace

void NamedBarrier::sync(Here here) const {
  const CallSite site{here};
  record(Opcode::barrier_sync, {id_.any(), Value<i32>{threads_}.any()});
}

void NamedBarrier::arrive(Here here) const {
  const CallSite site{here};
  record(Opcode::barrier_arrive, {id_.any(), Value<i32>{threads_}.any()});
}

NamedBarrier NamedBarriers::operator[](const Index& index) const {
  const CallSite site{index.here};
  const Value<i32> position{detail::compute(Opcode::checked_index, DType::i32,
                                            {index.as(DType::i32), Value<i32>{count_}.any()},
                                            ir::Text{"the named barriers"})};
  return {position + first_, threads_};
}

void MBarrier::initialize(const Value<u32>& arrivals, Here here) const {
  const CallSite site{here};
  record(Opcode::mbarrier_init, {local(address_), arrivals.any()});
}

void MBarrier::invalidate(Here here) const {
  const CallSite site{here};
  record(Opcode::mbarrier_invalidate, {local(address_)});
}

void MBarrier::arrive(MemoryScope scope, Here here) const {
  const CallSite site{here};
  record(Opcode::mbarrier_arrive, {address_.any()}, release(address_, scope));
}

ArrivalToken MBarrier::arrive_with_token(Here here) const {
  const CallSite site{here};
  return {Value<u64>{
      detail::compute(Opcode::mbarrier_arrive, DType::u64, {local(address_)}, release(address_))}};
}

void MBarrier::expect(const Value<u32>& bytes, Here here) const {
  const CallSite site{here};
  record(Opcode::mbarrier_expect, {address_.any(), bytes.any()},
         ir::MemoryAccess{.space = address_.access().space, .order = MemoryOrder::relaxed});
}

void MBarrier::arrive_and_expect(const Value<u32>& bytes, Here here) const {
  const CallSite site{here};
  record(Opcode::mbarrier_arrive_expect, {address_.any(), bytes.any()}, release(address_));
}

void MBarrier::arrive_after_copies(Here here) const {
  const CallSite site{here};
  record(Opcode::copy_async_arrive, {local(address_)});
}

void MBarrier::wait(const Value<u32>& parity, MemoryScope scope, Here here) const {
  const CallSite site{here};
  record(Opcode::mbarrier_wait, {local(address_), parity.any()}, acquire(scope));
}

void MBarrier::wait(const ArrivalToken& token, Here here) const {
  const CallSite site{here};
  record(Opcode::mbarrier_wait_token, {local(address_), token.state.any()},
         acquire(MemoryScope::block));
}

void MBarriers::add_arrivals(int count) const {
  detail::recorder().barriers.at(setup_).arrivals += count;
}

void mbarrier_init_fence(Here here) {
  const CallSite site{here};
  record(Opcode::mbarrier_init_fence);
}

}  // namespace cubist
