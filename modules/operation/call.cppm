// A call of any operation, once it is checked, and all that can be done with it.
module;
#include <any>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

export module cubist.operation.core:call;

import cubist.dispatch;
import cubist.reference;
import :operands;
import :settings;

export namespace cubist::op {

struct RunOptions {
  Stream stream = nullptr;

  /// See `workspace_bytes`. Without it, a call that needs one allocates it in stream order.
  TensorView workspace;

  /// Compiles for these very extents, rather than for their size class.
  bool exact = false;

  /// Uses only the features and the shared memory of this older target.
  std::optional<Target> features;
};

/// Which values the extents that vary may take in one program.
enum class Range : u8 {
  size_class,  ///< those near the problem's own: what an ordinary call compiles
  any,         ///< all, with the problem's own as typical ones: what a shipped library needs
};

/// An element in f64, and how far the kernel's arithmetic may stray before the final rounding.
struct Exact {
  f64 value = 0;
  f64 slack = 0;
};

/// The f64 result of a call, a row at a time.
struct Reference {
  f64 terms = 1;  ///< the multiply-adds behind one element, which decide how many rows are checked

  /// The elements along an output's last axis, at these indices of its other axes.
  std::function<std::vector<Exact>(std::string_view output, const Extents& row)> row;
};

/// An option that a program fixes, so that it refuses arguments which were made for another value.
struct FixedOption {
  std::string name;
  std::string value;
  bool binds = true;  ///< false if a program for this value serves every other; list it last
};

/// The config that a call takes.
struct Pick {
  std::string config;
  bool is_tuned = false;  ///< whether a table has this very problem
  bool is_exact = false;  ///< whether every extent is static
  std::function<Program()> expand;
};

class AnyCall;

/// What follows from a description. `op::operation<Description>()` gives the one object for each.
struct Operation {
  std::string name;
  std::string summary;
  std::vector<OperandInfo> operands;  ///< its tensors, in the order of the kernel's arguments
  std::vector<SettingInfo> settings;
  std::vector<SettingInfo> sizes;  ///< that `example` takes

  /// Throws an `InputError` for what the operation cannot do.
  AnyCall (*check)(const Request& request) = nullptr;

  /// The request, with the layouts of inputs of these sizes and this type. Null if there are none.
  Request (*example)(Request request, const SettingValues& sizes, DType dtype) = nullptr;

  /// The request, with what a command line assumes where a C++ caller has to say it.
  Request (*for_command)(Request request) = nullptr;
};

namespace detail {

struct AnyConfig {
  std::string name;
  std::any value;
};

/// A description's `Problem`, with the functions that take it.
class AnyProblem {
 public:
  virtual ~AnyProblem() = default;

  [[nodiscard]] virtual const Operation& operation() const = 0;

  /// `other` is of the same operation.
  [[nodiscard]] virtual bool precedes(const AnyProblem& other) const = 0;

  /// Whether its outputs have no elements.
  [[nodiscard]] virtual bool is_empty() const = 0;
  [[nodiscard]] virtual bool is_exact() const = 0;

  /// Null if no extent of the operation varies.
  [[nodiscard]] virtual std::shared_ptr<const AnyProblem> dynamic(Range range) const = 0;

  [[nodiscard]] virtual std::vector<AnyConfig> candidates(const Target& target) const = 0;
  [[nodiscard]] virtual std::optional<AnyConfig> parse(const Target& target,
                                                       const std::string& name) const = 0;
  [[nodiscard]] virtual std::optional<f64> cost(const Target& target,
                                                const AnyConfig& config) const = 0;
  [[nodiscard]] virtual Program program(const Target& target, const AnyConfig& config) const = 0;

  /// Its variant, size class, shape and layout.
  [[nodiscard]] virtual TableKey key(const Target& target) const = 0;

  [[nodiscard]] virtual std::vector<FixedOption> options() const = 0;
  [[nodiscard]] virtual f64 work(const Target& target) const = 0;
  [[nodiscard]] virtual const char* objection_to_capture() const = 0;
};

using ProblemPointer = std::shared_ptr<const AnyProblem>;

/// A description's operands and settings as they were given, with the functions that take them.
class AnyInvocation {
 public:
  virtual ~AnyInvocation() = default;

  [[nodiscard]] virtual Reference reference(const NamedTensors& on_host) const = 0;
  virtual void fill(const NamedTensors& on_host) const = 0;
  [[nodiscard]] virtual bool has_function() const = 0;
  [[nodiscard]] virtual std::string formula() const = 0;
  [[nodiscard]] virtual AnyCall for_tuning(TuningOptions& options) const = 0;
};

struct Choice {
  ProblemPointer problem;
  AnyConfig config;
  bool is_tuned = false;
};

/// What a run on the device takes; and what a program for exactly this problem does.
Choice choose(const ProblemPointer& problem, const Device& device, const RunOptions& options);
Choice choose(const ProblemPointer& problem, const Target& target);

/// Hears of each choice for a target, so that a build can say which winners it took.
void observe_choices(std::function<void(const Choice&)> hear);

/// A program's `fixed_options`, or the `options` of a list of arguments.
std::string option_lines(std::span<const FixedOption> options, bool of_program);

}  // namespace detail

/// The relative error of each output, and whether each element is right.
using Comparisons = std::vector<std::pair<std::string, reference::Comparison>>;

/// One call of an operation, checked but not yet run. Its tensors need memory only to run.
class AnyCall {
 public:
  /// `given` are the operands before the check, and `checked` those that it left for the kernel.
  AnyCall(detail::ProblemPointer problem, std::shared_ptr<const detail::AnyInvocation> invocation,
          detail::Slots given, detail::Slots checked);

  [[nodiscard]] const Operation& operation() const { return problem_->operation(); }

  /// As they were given or inferred.
  [[nodiscard]] const std::vector<Operand>& operands() const { return operands_; }

  /// What its programs are launched with. One that was made for other options refuses them.
  [[nodiscard]] std::vector<KernelArgument> arguments() const;

  /// Such as "out = relu(a @ b)".
  [[nodiscard]] std::string formula() const { return invocation_->formula(); }

  /// Queues the work. The first call of a size class on a device compiles a kernel.
  void run(const Device& device, const RunOptions& options) const;
  void run(const Device& device, Stream stream = nullptr) const {
    run(device, RunOptions{.stream = stream});
  }

  [[nodiscard]] i64 workspace_bytes(const Device& device, const RunOptions& options = {}) const;

  /// What `run` takes. It compiles and times nothing.
  [[nodiscard]] Pick pick(const Device& device, const RunOptions& options = {}) const;

  /// For these very extents: the winner on any card of that architecture, else the first candidate.
  [[nodiscard]] Pick pick(const Target& target) const;
  [[nodiscard]] Program program(const Target& target) const { return pick(target).expand(); }

  /// The same call, whose programs leave the extents that vary to each launch.
  [[nodiscard]] AnyCall dynamic(Range range = Range::any) const;

  /// The most promising first.
  [[nodiscard]] std::vector<Candidate> candidates(const Target& target) const;

  [[nodiscard]] TableKey key(const Device& device, const RunOptions& options = {}) const;

  /// Judges the first 32 candidates, or a `shortlist`, on random values against the reference. The
  /// same call then runs the winner, in this process and in later ones.
  TableEntry tune(const Device& device, const TuningOptions& tuning = {},
                  const RunOptions& options = {}) const;

  /// Host tensors with its layouts: seeded standard normal inputs, and outputs full of NaN.
  [[nodiscard]] std::map<std::string, Tensor> random_tensors(u64 seed) const;

  /// Holds the outputs among `on_host` to the reference of its inputs. Past `budget` multiply-adds
  /// for one, it takes an even spread of rows: at least 8, with the first and the last. An operand
  /// that is read and written is checked too if `before` has the values that it started with.
  [[nodiscard]] Comparisons compare(const NamedTensors& on_host, f64 budget = 0x1p31,
                                    const NamedTensors& before = {}) const;

  /// What the simulator has to do, in multiply-adds or their like.
  [[nodiscard]] f64 work(const Target& target) const { return problem_->work(target); }

  [[nodiscard]] const detail::ProblemPointer& problem() const { return problem_; }

 private:
  friend struct CallParts;

  detail::ProblemPointer problem_;
  std::shared_ptr<const detail::AnyInvocation> invocation_;
  std::vector<Operand> operands_;
  std::vector<KernelArgument> arguments_;
  std::vector<int> sources_;  ///< each argument's place in `operands_`; -1 for a number
};

}  // namespace cubist::op

namespace cubist::op {

/// For the core's own files.
struct CallParts {
  const detail::AnyInvocation* invocation;
  std::span<const KernelArgument> arguments;
  std::span<const int> sources;

  explicit CallParts(const AnyCall& call)
      : invocation(call.invocation_.get()), arguments(call.arguments_), sources(call.sources_) {}
};

/// The device's own, or the options' features on the device's SMs and memory.
Target target_of(const Device& device, const RunOptions& options);

/// The problem that a run compiles: the very one if that is asked for or tuned, else its class.
detail::ProblemPointer problem_to_run(const detail::ProblemPointer& problem, const Device& device,
                                      const RunOptions& options);

/// The config for exactly this problem, be it a class or not.
detail::Choice choose_config(const detail::ProblemPointer& problem, const Device& device,
                             const Target& target);

/// Rises whenever a pick may have changed.
u64 pick_generation();

/// Rows of an output that take about `budget` multiply-adds, but at least `fewest`, evenly spread.
std::vector<Extents> sampled_rows(const TensorView& output, f64 terms, f64 budget, i64 fewest);

/// Throws an `InputError` if the reference gives a row of another length.
std::vector<Exact> exact_row(const Reference& reference, const Operand& output, const Extents& row);

}  // namespace cubist::op
