module;
#include <optional>
#include <string>

export module cubist.ir:passes;

import cubist.base;
import :kernel;
import :plan;
import :program;

export namespace cubist::ir {

/// Why `operation` is malformed, or cannot run on the program's target; nothing if it is sound.
/// It looks at the operation alone, so it can be asked while a kernel is being recorded.
std::optional<std::string> find_fault(const Target& target, const Kernel& kernel,
                                      const Launch& launch, const Operation& operation);

/// Throws an `ExpansionError` at the first fault in any operation, scope, limit or plan entry.
void verify(const Program& program);

/// Folds constants, merges equal values, settles branches and checks that ranges decide, and drops
/// what is dead. The result does not depend on the order in which the host compiler evaluated the
/// operands of one C++ expression.
void simplify(Program& program);

struct PrintOptions {
  bool locations = false;
};

std::string print(const Program& program, const PrintOptions& options = {});

}  // namespace cubist::ir
