// The rules for memory, barriers and copies.
module;
#include <algorithm>
#include <cstddef>
#include <iterator>
#include <optional>
#include <string>
#include <vector>

module cubist.ir;

import :rules;

namespace cubist::ir {

Fault Rules::reach(const MemoryAccess& access) const {
  if (access.space == Space::cluster) {
    return needs(Feature::clusters, "another block's shared memory");
  }
  return access.scope == MemoryScope::cluster ? needs(Feature::clusters, "cluster scope") : Fault();
}

Fault Rules::address(const MemoryAccess& access) const {
  const bool global = access.space == Space::global;
  if (access.read_only && !(global && is(Opcode::load))) {
    return fault("only a load from global memory can be read-only");
  }
  if (auto found = has_type(operand(0), global ? DType::u64 : DType::u32,
                            global ? "a global address" : "a shared address")) {
    return found;
  }
  return reach(access);
}

Fault Rules::load_or_store(const MemoryAccess& access) const {
  const DType type = is(Opcode::load) ? result() : operand(1);
  if (moved() == 3 || moved() > 4 || moved() * size_of(type) > 16) {
    return fault("a ", name_, " moves 1, 2 or 4 elements and at most 16 bytes, not ", moved(),
                 " of ", name_of(type));
  }
  const MemoryOrder strongest = is(Opcode::load) ? MemoryOrder::acquire : MemoryOrder::release;
  if (access.order > MemoryOrder::relaxed && access.order != strongest) {
    return fault("a ", name_, " is weak, relaxed or ", is(Opcode::load) ? "acquire" : "release",
                 "; add a fence for a stronger order");
  }
  return address(access);
}

Fault Rules::atomic(const Atomic& update) const {
  const DType type = operand(1);
  const std::size_t values = operation_.operands.size() - 1;
  if (!operation_.results.empty()) {
    if (values != (update.op == AtomicOp::compare_exchange ? 2 : 1)) {
      return fault("an atomic takes one value, or two if it compares and exchanges");
    }
  } else if (update.op >= AtomicOp::exchange) {
    return fault("an exchange gives the old value of one element, and cannot reduce");
  } else if (values > 1 && (values == 3 || values > 4 || !update.takes_vectors(type, target_))) {
    return fault("the only atomic on several values is a relaxed add of 2 or 4 of f32, f16x2 or ",
                 "bf16x2 in global memory, from sm_90 on");
  }
  if (is_integer(type) && size_of(type) < 4) {
    return fault("atomics on integers need 32 or 64 bits, not ", name_of(type));
  }
  if (!is_integer(type) && update.op > AtomicOp::max) {
    return fault("the atomics on ", name_of(type), " are add, min and max; use an integer's bits");
  }
  return address(update.access);
}

Fault Rules::fence(const MemoryAccess& access) const {
  return access.order > MemoryOrder::relaxed
             ? reach(access)
             : fault("a weak or relaxed fence orders nothing; use acq_rel");
}

Fault Rules::barrier() const {
  const auto threads = operation_.operands.size() == 2 ? constant(1) : std::nullopt;
  if (threads && (*threads <= 0 || *threads % warp_size != 0)) {
    return fault(
        "a barrier counts whole warps, so its thread count must be a positive multiple "
        "of 32, not ",
        *threads);
  }
  return within(0, 0, Target::named_barriers - 1, "a barrier's id");
}

Fault Rules::cluster_arrive(const MemoryAccess& access) const {
  return access.order == MemoryOrder::release || access.order == MemoryOrder::relaxed
             ? Fault()
             : fault(name_, " is release or relaxed");
}

Fault Rules::mbarrier(const MemoryAccess& access) const {
  const bool waits = is(Opcode::mbarrier_wait) || is(Opcode::mbarrier_wait_token);
  if (access.space == Space::global) {
    return fault("an mbarrier lives in shared memory, not in global memory");
  }
  if (access.space == Space::cluster && (waits || !operation_.results.empty())) {
    return fault("another block's mbarrier takes arrivals, but gives no token and no wait");
  }
  if (auto found = reach(access)) {
    return found;
  }
  if (is(Opcode::mbarrier_expect) || is(Opcode::mbarrier_arrive_expect)) {
    return within(1, 0, max_mbarrier_count, "the bytes that an mbarrier expects");
  }
  return is(Opcode::mbarrier_wait) ? within(1, 0, 1, "a parity") : Fault();
}

Fault Rules::copy_async(const AsyncCopy& copy) const {
  if (copy.bytes != 4 && copy.bytes != 8 && copy.bytes != 16) {
    return fault("cp.async copies 4, 8 or 16 bytes, not ", copy.bytes);
  }
  return within(2, 0, copy.bytes, "the bytes that this cp.async reads");
}

Fault Rules::group_wait(const GroupWait& wait) const {
  if (wait.pending < 0) {
    return fault(name_, " cannot leave ", wait.pending, " groups pending");
  }
  return wait.reads_only && !is(Opcode::bulk_wait)
             ? fault("only bulk_wait can wait for reads alone")
             : Fault();
}

Fault Rules::bulk_copy() const {
  const auto bytes = constant(2);
  return bytes && *bytes % 16 != 0 ? fault("a bulk copy moves a multiple of 16 bytes, not ", *bytes)
                                   : Fault();
}

Fault Rules::tensor_copy(const TensorCopy& copy) const {
  if (static_cast<std::size_t>(copy.map) >= launch_.tensor_maps.size()) {
    return fault(name_, " names no tensor map of this launch");
  }
  if (is(Opcode::tensor_map_prefetch)) {
    return {};
  }
  const TensorMapRecipe& map = launch_.tensor_maps[copy.map];
  if (!is(Opcode::tma_load) && (copy.multicast || map.im2col)) {
    return fault("only a TMA load can multicast or use im2col");
  }
  if (copy.multicast && !target_.has(Feature::clusters)) {
    return needs(Feature::clusters, "multicast");
  }
  if (auto found = coordinates(copy, map)) {
    return found;
  }
  return copy.reduction ? reduction(*copy.reduction, map.type) : Fault();
}

Fault Rules::coordinates(const TensorCopy& copy, const TensorMapRecipe& map) const {
  const auto count_of = [&](DType type) {
    return std::ranges::count_if(operation_.operands,
                                 [&](ValueId id) { return kernel_[id].type == type; });
  };
  const auto rank = std::ssize(map.extents);
  if (count_of(DType::i32) != rank) {
    return fault("tensor map '", map.name, "' has ", rank, " axes, but ", name_, " has ",
                 count_of(DType::i32), " coordinates");
  }
  const auto offsets = map.im2col ? rank - 2 : 0;
  if (count_of(DType::u16) != offsets + (copy.multicast ? 1 : 0)) {
    return fault("this tma_load takes ", offsets, " im2col offsets and ",
                 copy.multicast ? "a" : "no", " multicast mask, but has ", count_of(DType::u16),
                 " u16 operands");
  }
  return {};
}

Fault Rules::reduction(AtomicOp op, DType type) const {
  if (!is(Opcode::tma_store)) {
    return fault("only a TMA store can reduce");
  }
  const bool half = type == DType::f16 || type == DType::bf16;
  const bool wide_integer = is_integer(type) && size_of(type) >= 4;
  bool exists = wide_integer && op < AtomicOp::exchange;
  if (op == AtomicOp::add) {
    exists = half || type == DType::f32 || (wide_integer && type != DType::i64);
  } else if (op == AtomicOp::min || op == AtomicOp::max) {
    exists = half || wide_integer;
  }
  return exists ? Fault()
                : fault("TMA has no such reduction on ", name_of(type),
                        ": it adds f16, bf16, f32, i32, u32 and u64, takes the min and max of "
                        "f16, bf16 and 32- or 64-bit integers, and combines those integers' bits");
}

}  // namespace cubist::ir
