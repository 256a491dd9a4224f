module;
#include <functional>
#include <vector>

module cubist.kernels.gemm_model;

namespace cubist {

f64 pipeline_time(const Target& target, const GemmDescription& gemm, const PipelineConfig& config) {
  return analytic_time(target, gemm, config);
}

}  // namespace cubist
