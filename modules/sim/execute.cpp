// The switch over every opcode.
module;
#include <array>
#include <bit>
#include <vector>

module cubist.sim;

import cubist.ir;
import :operations;
import :promises;

namespace cubist::sim {
namespace {

Status give(const Step& step, i64 value) {
  step.result().fill(step.lanes, value);
  return Status::next;
}

void give_thread_index(const Step& step) {
  Register& result = step.result();
  for (const int lane : EachLane(step.lanes)) {
    result.bits[lane] = step.warp.index * warp_size + lane;
  }
  result.tainted &= ~step.lanes;
}

void elect(const Step& step) {
  step.result().fill(step.lanes, 0);
  step.result().bits[first_lane(step.lanes)] = 1;
}

void warp_sync(const Step& step) {
  if (step.checks()) {
    step.warp.clocks.synchronise();
  }
}

void copy_async_commit(const Step& step) {
  CopyQueue& queue = step.warp.async_copies;
  queue.groups.commit({.lanes = step.lanes, .through = queue.issued});
}

void wgmma_fence(const Step& step) {
  ++step.warp.products.fences;
}

void wgmma_commit(const Step& step) {
  step.warp.products.groups.push_back(step.warp.products.issued);
}

Status run(void (*operation)(const Step&), const Step& step, Status status = Status::next) {
  operation(step);
  return status;
}

}  // namespace

Status execute(const Step& step) {
  using ir::Opcode;
  switch (step.instruction.opcode) {
    case Opcode::add:
    case Opcode::subtract:
    case Opcode::multiply:
    case Opcode::divide:
    case Opcode::remainder:
    case Opcode::min:
    case Opcode::max:
    case Opcode::negate:
    case Opcode::abs:
    case Opcode::fma:
    case Opcode::multiply_high:
    case Opcode::add_saturate:
    case Opcode::subtract_saturate:
    case Opcode::bit_and:
    case Opcode::bit_or:
    case Opcode::bit_xor:
    case Opcode::bit_not:
    case Opcode::shift_left:
    case Opcode::shift_right:
    case Opcode::popcount:
    case Opcode::leading_zeros:
    case Opcode::bit_reverse:
    case Opcode::byte_permute:
    case Opcode::equal:
    case Opcode::not_equal:
    case Opcode::less:
    case Opcode::less_equal:
    case Opcode::select:
    case Opcode::convert:
    case Opcode::bit_cast:
    case Opcode::pack:
    case Opcode::low_half:
    case Opcode::high_half:
    case Opcode::math:
      return run(compute, step);
    case Opcode::thread_index:
      return run(give_thread_index, step);
    case Opcode::block_index:
      return give(step, step.block.index);
    case Opcode::block_size:
      return give(step, step.machine.kernel.block_size);
    case Opcode::block_count:
      return give(step, step.machine.block_count);
    case Opcode::cluster_rank:
      return give(step, step.block.rank);
    case Opcode::checked_index:
      return run(check_index, step);
    case Opcode::declare:
      return run(declare, step);
    case Opcode::read_variable:
      return run(read_variable, step);
    case Opcode::write_variable:
      return run(write_variable, step);
    case Opcode::read_table:
      return run(read_table, step);
    case Opcode::branch:
      return branch(step);
    case Opcode::for_loop:
      return for_loop(step);
    case Opcode::loop:
      return loop(step);
    case Opcode::break_loop:
    case Opcode::continue_loop:
      step.send(step.lanes, step.instruction.target);
      return Status::moved;
    case Opcode::exit:
      return exit_lanes(step);
    case Opcode::shared_address:
      return give(step, shared_base + step.machine.kernel[step.get<ir::SharedBufferId>()].offset);
    case Opcode::peer_address:
      return run(peer_address, step);
    case Opcode::load:
      return load(step);
    case Opcode::store:
      return run(store, step);
    case Opcode::atomic:
      return run(atomic, step, Status::yielded);
    case Opcode::fence:
      return run(fence, step);
    case Opcode::proxy_fence:
      return run(proxy_fence, step);
    case Opcode::shuffle:
      return run(shuffle, step);
    case Opcode::ballot:
      return run(ballot, step);
    case Opcode::elect:
      return run(elect, step);
    case Opcode::warp_sync:
      return run(warp_sync, step);
    case Opcode::barrier_sync:
    case Opcode::barrier_arrive:
      return named_barrier(step);
    case Opcode::cluster_arrive:
      return run(cluster_arrive, step);
    case Opcode::cluster_wait:
      return cluster_wait(step);
    case Opcode::mbarrier_init:
      return run(mbarrier_init, step);
    case Opcode::mbarrier_init_fence:
      return run(mbarrier_init_fence, step);
    case Opcode::mbarrier_invalidate:
      return run(mbarrier_invalidate, step);
    case Opcode::mbarrier_arrive:
    case Opcode::mbarrier_expect:
    case Opcode::mbarrier_arrive_expect:
      return run(mbarrier_arrive, step);
    case Opcode::mbarrier_wait:
    case Opcode::mbarrier_wait_token:
      return mbarrier_wait(step);
    case Opcode::copy_async:
      return run(copy_async, step);
    case Opcode::copy_async_commit:
      return run(copy_async_commit, step);
    case Opcode::copy_async_wait:
      return run(copy_async_wait, step, Status::yielded);
    case Opcode::copy_async_arrive:
      return run(copy_async_arrive, step);
    case Opcode::bulk_load:
      return run(bulk_load, step);
    case Opcode::bulk_store:
      return run(bulk_store, step);
    case Opcode::tma_load:
      return run(tma_load, step);
    case Opcode::tma_store:
      return run(tma_store, step);
    case Opcode::tma_prefetch:
      return run(tma_prefetch, step);
    case Opcode::tensor_map_prefetch:
      return Status::next;
    case Opcode::bulk_commit:
      return run(bulk_commit, step);
    case Opcode::bulk_wait:
      return run(bulk_wait, step, Status::yielded);
    case Opcode::load_matrix:
      return run(load_matrix, step);
    case Opcode::store_matrix:
      return run(store_matrix, step);
    case Opcode::mma_sync:
      return run(mma_sync, step);
    case Opcode::wgmma:
      return run(wgmma, step);
    case Opcode::wgmma_fence:
      return run(wgmma_fence, step);
    case Opcode::wgmma_commit:
      return run(wgmma_commit, step);
    case Opcode::wgmma_wait:
      return wgmma_wait(step);
    case Opcode::set_registers:
      return set_registers(step);
    case Opcode::dependency_wait:
      return run(dependency_wait, step);
    case Opcode::launch_dependents:
      return run(launch_dependents, step);
    case Opcode::print:
      return run(print, step);
    case Opcode::assertion:
      return run(check_assertion, step);
    case Opcode::promise:
      return run(check_promise, step);
    case Opcode::inline_ptx:
      return run(run_inline_ptx, step);
  }
  throw InternalError("the simulator met an unknown opcode");
}

}  // namespace cubist::sim
