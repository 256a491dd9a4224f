export module cubist.bench.attention;

import cubist.bench.harness;

export namespace cubist::bench {

/// An attention row's tensors, candidates and f64 result.
Problem attention_problem(const Rig& rig, const Workload& workload);

}  // namespace cubist::bench
