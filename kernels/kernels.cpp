module;
#include <vector>

module cubist.kernels;

namespace cubist::library {

std::vector<const op::Operation*> operations() {
  return {
      // One line for each.
      &op::operation<Matmul>(),
  };
}

}  // namespace cubist::library
