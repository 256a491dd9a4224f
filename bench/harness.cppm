// Checks and times several ways to do one piece of work. It knows no operation.
module;
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

export module cubist.bench.harness;

export import cubist.runtime;

export namespace cubist::bench {

/// A row of the workloads file.
struct Workload {
  std::string name;
  std::string group;
  std::string op;
  std::map<std::string, i64> numbers;
  std::map<std::string, std::string> words;

  /// These throw an `InputError` for a field that is missing and has no default.
  [[nodiscard]] i64 number(const std::string& field, std::optional<i64> otherwise = {}) const;
  [[nodiscard]] DType dtype() const;

  /// Empty if the field is missing.
  [[nodiscard]] std::string word(const std::string& field) const;

  /// Throws an `InputError` for any field but these and the common ones, as the row would
  /// otherwise be timed as another problem than it states.
  void allow_only(const std::vector<std::string_view>& fields) const;
};

/// The rows whose name or group is in `only`; all if it is empty. Throws an `InputError`.
std::vector<Workload> read_workloads(const std::string& path, const std::vector<std::string>& only);

/// How far an output is from the f64 result. An element that nothing wrote makes it NaN.
struct Accuracy {
  f64 error = 0;  ///< the Frobenius norm of the difference over that of the result
  f64 worst = 0;  ///< the largest difference in one element
};

enum class Side : u8 {
  ours,   ///< the library's public call
  extra,  ///< another path of ours, in a column of its own
  peer,
};

/// One way to do the work. Of those that share a name, only the fastest is reported.
struct Candidate {
  std::string name;
  Side side = Side::peer;

  /// Queues the work on one set of tensors. An `InputError` means that it cannot do this row.
  std::function<void(int set)> run;
};

/// Every set holds the same values, at its own addresses.
struct Problem {
  f64 flops = 0;
  f64 bytes = 0;                    ///< of one set
  std::vector<TensorView> outputs;  ///< one for each set
  std::vector<Candidate> candidates;
  std::function<Accuracy(const TensorView& output)> judge;

  /// Whether peers.py adds its peers. Input `i` must then come from `normal_sets` with seed `i`.
  bool has_pytorch_peers = false;

  /// Without them, the judge gives NaN for a wrong result, and the row is held to a copy's speed.
  bool has_peers = true;
};

f64 median(std::vector<f64> values);

/// How many sets of this size it takes to overflow L2.
int sets_for(f64 bytes);

struct Timing {
  std::string name;
  Side side = Side::peer;
  f64 us = 0;  ///< the median for one call
  Accuracy accuracy;
};

struct Result {
  std::string name;
  std::string group;
  f64 flops = 0;
  f64 bytes = 0;
  std::optional<f64> ceiling;  ///< in bytes a microsecond, for a row that is held to a copy's speed
  std::vector<Timing> timings;
  std::string skipped;             ///< why there are no timings
  std::vector<std::string> notes;  ///< candidates that were left out, and why

  /// Null if that side has no timing.
  [[nodiscard]] const Timing* fastest(Side side) const;

  /// The time that the ceiling allows, or else the fastest peer's, over this one.
  [[nodiscard]] f64 ratio(const Timing& timing) const;

  /// Whether the error is at most 1.5 times the fastest peer's, and the worst element 3 times.
  [[nodiscard]] bool is_accurate(const Timing& timing) const;

  /// Whether that holds for every timing of ours.
  [[nodiscard]] bool is_accurate() const;
};

/// The peers of peers.py, in a child process that starts when it is first needed. Its failures
/// throw an `InputError`.
class PyTorch {
 public:
  explicit PyTorch(std::string python) : python_(std::move(python)) {}

  /// Has each peer captured and judged. Those that cannot do the row get a note instead.
  std::vector<Timing> prepare(const Workload& workload, int sets, int calls,
                              std::vector<std::string>& notes) const;

  /// The microseconds of the second of two replays, for the row last prepared.
  [[nodiscard]] f64 time(const std::string& peer) const;

 private:
  class Child;

  std::string python_;
  mutable std::shared_ptr<Child> child_;
};

/// Where the work runs.
struct Rig {
  Device device;
  OwnedStream stream = device.create_stream();
  f64 seconds = 0.4;    ///< of timed replays for each row
  bool sweeps = false;  ///< whether every config of a kernel gets a column
  bool exact = false;   ///< whether the kernel for exactly the row's extents does
  bool tuned = false;   ///< whether the public call may take a table's entry for that very shape
  PyTorch pytorch{"python3"};
};

Result measure(const Rig& rig, const Workload& workload, const Problem& problem);

/// Lines of the table, and each group's geometric mean.
std::string table_heading();
std::string table_row(const Result& result);
std::string table_summary(const std::vector<Result>& results);

/// Replaces the file whole. Throws an `InputError`.
void write_results(const std::string& path, const std::vector<Result>& results);

}  // namespace cubist::bench
