module;
#include <optional>
#include <string>

module cubist.command:simulation;

import cubist.runtime;
import :option;

namespace cubist::cli {

/// The simulator's side of the command line.
class Simulation {
 public:
  Options options();

  /// The name of an option that was given; empty if none was.
  [[nodiscard]] const std::string& requested_by() const { return requested_by_; }

  /// Whether it leaves out some of the work, and so gives no result.
  [[nodiscard]] bool is_partial() const;

  [[nodiscard]] Device device() const;

  /// Throws an `InputError` for a problem that would take too long.
  [[nodiscard]] SimulatorOptions settings(u64 seed, f64 multiply_adds) const;

  /// Throws an `InputError` if a cluster that was chosen is not there.
  void check_clusters(const Verdict& verdict) const;

  void print(const Verdict& verdict) const;

 private:
  SimulatorOptions settings_;
  std::optional<Target> target_;
  bool no_checks_ = false;
  u64 step_limit_ = 0;
  bool counts_ = false;
  std::string requested_by_;
};

}  // namespace cubist::cli
