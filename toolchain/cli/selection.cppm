module;
#include <optional>
#include <string>

module cubist.command:selection;

import cubist.operation.core;
import :option;

namespace cubist::cli {

/// Which of a call's programs a command takes: by default the exact one, in its tuned config.
class Selection {
 public:
  Options options_after(Options others);

  [[nodiscard]] op::Pick pick(const op::AnyCall& call, const Device& device) const;
  [[nodiscard]] op::Pick pick(const op::AnyCall& call, const Target& target) const;

  /// One line of printable ASCII, such as "threads 256 (tuned)".
  [[nodiscard]] std::string describe(const op::Pick& pick) const;

 private:
  [[nodiscard]] op::AnyCall with_extents(const op::AnyCall& call) const;

  std::optional<std::string> config_;
  std::string extents_ = "exact";
};

}  // namespace cubist::cli
