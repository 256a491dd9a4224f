module;
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.thread;

import cubist.ir;
import cubist.runtime;
import :expansion;

namespace cubist {

Program detail::run_expansion(const ExpandOptions& options, std::span<const Spec> specs,
                              FunctionRef<void(Signature&)> body, Here here) {
  Expansion expansion{options.name, options.target};
  const CallSite site{here};
  Signature signature{specs};
  site.call_back([&] { body(signature); });
  if (options.name.empty()) {
    expansion.program.name = default_kernel_name(expansion, signature.parameters(), here);
    expansion.kernel().kernel.name = expansion.program.name;
  }
  expansion.next_kernel({});
  if (expansion.program.kernels.empty()) {
    refuse("the function expands to no kernel; call s.grid(blocks, threads) in it");
  }
  ir::verify(expansion.program);
  if (options.simplify) {
    ir::simplify(expansion.program);
  }
  return std::move(expansion.program);
}

void Exports::add(std::string name, Program program) {
  program.name = std::move(name);
  programs_.push_back(std::move(program));
}

}  // namespace cubist
