// The library's side of a row, for any operation: its inputs, its call, and its other configs.
module;
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

export module cubist.bench.library;

export import cubist.bench.harness;
export import cubist.operation;

export namespace cubist::bench {

/// Adds the public call as ours; and beside it a table's winner, and what the rig asks for.
void enter_library(const Rig& rig, const std::function<op::AnyCall(int set)>& call,
                   Problem& problem, const std::optional<Target>& features = {});

/// Null if the library has none of that name.
const op::Operation* find_operation(const std::string& name);

/// Sets of tensors, in the layouts that an operation's description gives for some sizes. Input `i`
/// is drawn with the seed `i`. Copies share the memory.
class Operands {
 public:
  Operands(const Rig& rig, const std::string& operation, DType dtype,
           const op::SettingValues& sizes, const op::SettingValues& settings);

  [[nodiscard]] const NamedTensors& operator[](int set) const { return sets_->at(set); }
  [[nodiscard]] op::AnyCall call(int set) const;

  /// With its bytes, its first output, and the library's candidates.
  [[nodiscard]] Problem problem(const Rig& rig, const std::optional<Target>& features = {}) const;

 private:
  const op::Operation* operation_;
  op::SettingValues settings_;
  f64 bytes_ = 0;
  std::string output_;
  std::shared_ptr<std::vector<NamedTensors>> sets_;
};

/// A row of an operation that has no peer here. Its fields are the operation's sizes and settings,
/// and its outputs are held to the operation's own reference.
Problem described_problem(const Rig& rig, const Workload& workload);

}  // namespace cubist::bench
