module;
#include <array>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

export module cubist.dispatch:tuning;

import cubist.dispatch.key;
import cubist.runtime;
import :judge;
import :table;

export namespace cubist {

/// What is known for this device's card: the shipped tables, and over them all that was tuned with
/// this cache folder. Files are read once in a process, and one that cannot be costs a warning.
std::shared_ptr<const DispatchTable> table_for(const Device& device);

/// Where this card's tuning is kept; empty if there is no cache folder.
std::string table_path(const Device& device);

/// Adds a shipped table for the rest of the process, as `CUBIST_TABLES` does.
void use_table(const DispatchTable& table);

/// Judges the candidates, and keeps the result in the device's table and its file. If the table
/// already has these very programs on this problem, nothing is compiled or run.
TableEntry tune(const Device& device, const TableKey& key, std::span<const Candidate> candidates,
                std::span<const KernelArgument> arguments, const TuningOptions& options = {});

/// Runs `work`, which opens a device and tunes with the options that it is given, in a child
/// process. When a candidate faults, or takes over `timeout_seconds`, another child carries on
/// without it. Call it while the process has one thread, and before it uses CUDA.
TableEntry tune_isolated(const std::function<TableEntry(const TuningOptions&)>& work,
                         const TuningOptions& options = {}, f64 timeout_seconds = 60);

/// Candidates that launch as one kernel. Each call runs the table's pick for its arguments, else
/// the first candidate that takes them. Copies share it, and any number of threads may launch it.
/// It must outlive the CUDA graphs that captured it.
class TunedKernel {
 public:
  using Arguments = std::span<const KernelArgument>;

  /// `name` tells it from other kernels in the table. Nothing is compiled yet.
  TunedKernel(Device device, std::string name, std::vector<Candidate> candidates,
              OpKind kind = OpKind::other);

  /// Leaves the arguments as they are.
  TableEntry tune(const TuningOptions& options, Arguments arguments) const;

  void launch(const LaunchOptions& options, Arguments arguments) const;

  /// The name of the candidate that a launch would run.
  [[nodiscard]] std::string pick(Arguments arguments) const;
  [[nodiscard]] i64 workspace_bytes(Arguments arguments) const;
  [[nodiscard]] TableKey key(Arguments arguments) const;

  template <Launchable... Each>
  TableEntry tune(const TuningOptions& options, const Each&... arguments) const {
    return tune(options, listed(arguments...));
  }

  template <Launchable... Each>
  void launch(const LaunchOptions& options, const Each&... arguments) const {
    launch(options, listed(arguments...));
  }

  template <Launchable... Each>
  void operator()(const Each&... arguments) const {
    launch({}, listed(arguments...));
  }

  template <Launchable... Each>
  [[nodiscard]] std::string pick(const Each&... arguments) const {
    return pick(listed(arguments...));
  }

  template <Launchable... Each>
  [[nodiscard]] i64 workspace_bytes(const Each&... arguments) const {
    return workspace_bytes(listed(arguments...));
  }

  template <Launchable... Each>
  [[nodiscard]] TableKey key(const Each&... arguments) const {
    return key(listed(arguments...));
  }

 private:
  class State;

  template <class... Each>
  static std::array<KernelArgument, sizeof...(Each)> listed(const Each&... arguments) {
    return {arguments...};
  }

  std::shared_ptr<State> state_;
};

namespace detail {

/// Rises whenever a table changes, so that picks made before are made again.
u64 table_generation();

/// The `candidate_set` of an operation's entries. Their winners are configs, which stay good
/// whatever becomes of the list that they came from.
inline constexpr const char* any_candidates = "any";

/// All that is known of one kernel, with each entry filed under `any_candidates`.
std::shared_ptr<const DispatchTable> operation_table(const std::string& kernel,
                                                     const Device& device);

/// The same from every card of the target's architecture, filed under no card. Within the shipped
/// tables, and within the cache's, a GPU's entries override the simulator's.
std::shared_ptr<const DispatchTable> operation_table(const std::string& kernel,
                                                     const Target& target);

/// One tensor's part of `TableKey::layout`.
std::string layout_of(const Extents& extents, const Extents& strides, int alignment);

}  // namespace detail

}  // namespace cubist

namespace cubist {

/// Adds it to its card's table. A file that cannot take it costs a warning.
void remember(const TableEntry& entry);

/// The same for what another process has tuned, and has written to the file.
void adopt(const TableEntry& entry);

}  // namespace cubist
