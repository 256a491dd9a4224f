module;
#include <map>
#include <string>
#include <vector>

export module bench.race;

import cubist;

export namespace bench {

/// A sample's arguments, as against_triton.py describes them.
struct Request {
  cubist::ExpandOptions options;
  std::vector<cubist::TensorView> tensors;  ///< in order, without the scalars
  std::map<std::string, int> numbers;

  [[nodiscard]] int number(const std::string& name, int otherwise) const {
    return numbers.contains(name) ? numbers.at(name) : otherwise;
  }
};

cubist::Program expand_sample(const std::string& name, const Request& request);

}  // namespace bench
