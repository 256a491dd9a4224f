// What each operation does. Their operands are listed with `ir::Opcode`.
module;
#include <cstddef>

module cubist.sim:operations;

import cubist.ir;
import :machine;

namespace cubist::sim {

Status execute(const Step& step);

// values.cpp
void compute(const Step& step);
void check_index(const Step& step);
void declare(const Step& step);
void read_variable(const Step& step);
void write_variable(const Step& step);
void read_table(const Step& step);
void shuffle(const Step& step);
void ballot(const Step& step);
void print(const Step& step);
void check_assertion(const Step& step);
void run_inline_ptx(const Step& step);

// control.cpp
Status branch(const Step& step);
Status for_loop(const Step& step);
Status loop(const Step& step);
Status exit_lanes(const Step& step);

// loads.cpp
void peer_address(const Step& step);
Status load(const Step& step);
void store(const Step& step);
void load_matrix(const Step& step);
void store_matrix(const Step& step);

// atomics.cpp
Status strong_load(const Step& step);
void strong_store(const Step& step);
void atomic(const Step& step);

// fences.cpp
void fence(const Step& step);
void memory_fence(const Step& step, MemoryOrder order, MemoryScope scope);
void proxy_fence(const Step& step);
void mbarrier_init_fence(const Step& step);

/// What a relaxed write by `lanes` releases in `scope`, thanks to their own earlier fences.
Clock released_by_fences(const Step& step, LaneMask lanes, std::size_t scope);

/// Keeps the clocks that a relaxed read by `lanes` has observed, for a later fence of `scope`.
void defer_acquire(const Step& step, LaneMask lanes, std::size_t scope, const ReleaseClocks& seen);

// progress.cpp
void note_step(const Step& step);
void end_iteration(const Step& step);
void note_global_access(const Step& step, u64 address);

/// The lanes have read a stale value, so their loop is not a livelock: a later read will differ.
void note_stale_read(const Step& step);

/// The round at which the lanes began their last whole cycle of iterations; 0 if they are in none.
u64 repeating_since(const Machine& machine, const LaneGroup& lane_group);

// barriers.cpp
Status named_barrier(const Step& step);
void cluster_arrive(const Step& step);
Status cluster_wait(const Step& step);
void dependency_wait(const Step& step);
void launch_dependents(const Step& step);

/// A warp that leaves by an early exit holds up no barrier of its whole block or cluster.
void drop_from_barriers(const Step& step);

// registers.cpp
Status set_registers(const Step& step);

/// Reports a setmaxnreg that only a part of a warpgroup has run.
void check_budget_changes(Machine& machine, const Block& block);

// mbarriers.cpp
void mbarrier_init(const Step& step);
void mbarrier_invalidate(const Step& step);
void mbarrier_arrive(const Step& step);
Status mbarrier_wait(const Step& step);
void copy_async_arrive(const Step& step);

/// Checks that a copy may complete on the barrier, and gives the epoch at which it will have.
Epoch begin_transaction(const Step& step, int lane, const Place& place);
void schedule_completion(Machine& machine, Completion completion);
void complete(Machine& machine, Completion& completion);

// copies.cpp
void copy_async(const Step& step);
void copy_async_wait(const Step& step);
void bulk_load(const Step& step);
void bulk_store(const Step& step);
void tma_load(const Step& step);
void tma_store(const Step& step);
void tma_prefetch(const Step& step);
void bulk_commit(const Step& step);
void bulk_wait(const Step& step);

// transfers.cpp
void move_bytes(Machine& machine, const Transfer& transfer, LaneMask lanes);
void finish_copies(Machine& machine, CopyQueue& queue, CopyGroups::Group group);

// products.cpp
Warpgroup& warpgroup_of(const Step& step);
void mma_sync(const Step& step);
void wgmma(const Step& step);
Status wgmma_wait(const Step& step);

/// Other code uses an element of a variable.
void note_register_access(const Step& step, int lane, u32 index, bool writes);

}  // namespace cubist::sim
