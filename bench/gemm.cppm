export module cubist.bench.gemm;

import cubist.bench.cublas;
import cubist.bench.harness;

export namespace cubist::bench {

/// A GEMM row's tensors, candidates and f64 result. What the library lacks throws an `InputError`.
Problem gemm_problem(const Rig& rig, const Cublas& cublas, const Workload& workload);

}  // namespace cubist::bench
