module;
#include <string>
#include <utility>
#include <vector>

export module cubist.bench.attention;

import cubist.bench.harness;
import cubist.kernels.attention;

export namespace cubist::bench {

/// An attention row's tensors, candidates and f64 result. Each of `tilings` gets a column.
Problem attention_problem(const Rig& rig, const Workload& workload,
                          const std::vector<std::pair<std::string, AttentionTiling>>& tilings = {});

}  // namespace cubist::bench
