export module cubist.bench.conv;

import cubist.bench.harness;

export namespace cubist::bench {

/// A convolution row's tensors, our call and the f64 result. Its peer is in peers.py.
Problem conv_problem(const Rig& rig, const Workload& workload);

}  // namespace cubist::bench
