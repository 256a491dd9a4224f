// The library's use of `pipelined_matmul`.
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

Program program_for(const Target& target, const MatmulProblem& problem,
                    const PipelineConfig& config) {
  if (const char* rule = config.validate(target, stage_type(target, problem), halves_of(problem))) {
    throw InputError(detail::concat("matmul cannot use this config: ", rule));
  }
  return with_precision(problem, [&]<MatmulPrecision MP>(MP /*precision*/) {
    using Input = InMatrices<typename MP::Input>;
    using Source = TileSource<typename MP::Stage>;
    const auto kernel = [&](Scope& s, Input a, Input b, OutMatrices<typename MP::Output> out,
                            const ArgumentsOf<MP>& arguments) {
      require_m(s, problem, a.extent(-2), out.extent(-2));
      const Input lhs = loadable(s, problem, InputIdent::lhs, a);
      const Input rhs = loadable(s, problem, InputIdent::rhs, b.transposed());
      pipelined_matmul<MP>(s, config, Source::of(lhs), Source::of(rhs), out, arguments.epilogue());
    };
    return expand_matmul(target, problem, kernel);
  });
}

}  // namespace cubist
