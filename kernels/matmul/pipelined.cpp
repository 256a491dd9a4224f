// Warp-specialised persistent GEMM on TMA and wgmma: the library's use of `pipelined_matmul`.
module;
#include <algorithm>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.matmul;

import :signature;

namespace cubist {

void add_kernels(Scope& s, const MatmulProblem& problem, const PipelineConfig& config,
                 const MatmulOperands<op::Staged>& x) {
  const Target& target = s.target();
  if (const char* rule = config.validate(target, stage_type(target, problem), halves_of(problem))) {
    throw InputError(detail::concat("matmul cannot use this config: ", rule));
  }
  const auto most_rows = problem.most_m > 0 ? std::optional{problem.most_m} : std::nullopt;
  with_precision(problem, [&]<MatmulPrecision MP>(MP /*precision*/) {
    using Input = MP::Input;
    using Source = TileSource<typename MP::Stage>;
    const auto lhs = loadable(s, problem, InputIdent::lhs, x.a.as<Input>());
    const auto rhs = loadable(s, problem, InputIdent::rhs, x.b.as<Input>().transposed());
    pipelined_matmul<MP>(s, config, Source::of(lhs, most_rows), Source::of(rhs),
                         x.out.as<typename MP::Output>(),
                         staged_terms(problem, x).chain<EpilogueType<MP>>());
  });
}

}  // namespace cubist
