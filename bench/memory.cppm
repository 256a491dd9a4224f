module;
#include <vector>

export module cubist.bench.memory;

import cubist.bench.harness;

export namespace cubist::bench {

bool is_memory_bound(const Workload& workload);

/// A memory-bound row's tensors, our call and the f64 result. Its peers are in peers.py.
Problem memory_problem(const Rig& rig, const Workload& workload);

/// Puts a copy before the first row of the memory group or without peers, unless a row of the
/// ceiling group is there.
std::vector<Workload> with_ceiling_first(std::vector<Workload> workloads);

/// Gives the memory group's rows, and those without peers, the bytes a microsecond of the ceiling's
/// fastest peer.
void hold_to_ceiling(std::vector<Result>& results);

}  // namespace cubist::bench
