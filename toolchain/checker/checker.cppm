// `cubist check`: runs a file's programs on the simulator, with arguments that it makes up.
// docs/reference/check.md says how it chooses them.
module;
#include <array>
#include <bitset>
#include <limits>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

export module cubist.checker;

import cubist;
import cubist.exports;
import cubist.inspect;
import cubist.ir;
import cubist.loadable;

namespace cubist::checker {

using detail::concat;
using detail::join;
using Random = std::mt19937_64;

// options.cpp

/// What `--values` says of one argument. The numbers stay text until its type is known.
struct Values {
  enum class Order : u8 { random, sorted, distinct };

  std::optional<std::pair<std::string, std::string>> range;
  std::optional<Order> order;
};

/// What the user gave, by the arguments' names.
struct Given {
  std::map<std::string, std::vector<i64>> extents;
  std::map<std::string, Values> values;
  std::map<std::string, TensorView> tensors;
};

struct Options {
  bool wants_help = false;
  std::vector<Target> targets;
  std::vector<detail::ExportShape> shapes;
  std::vector<std::string> only;
  std::vector<std::string> input_files;
  Given given;
  SimulatorOptions simulator{.counts = false};  ///< with the first seed
  int seeds = 4;
  bool inspects = true;
  bool warnings_fail = false;
  std::optional<std::string> json;
};

Options parse_options(int argc, char** argv);
std::string usage();

// subjects.cpp

struct Subject {
  std::string name;
  Target target;
  std::string shape;  ///< that `cubist_exports` was given, if any
  Program program;
  std::optional<std::string> error;  ///< why a function did not expand
};

/// A kernel function that cannot be checked as it stands.
struct Omission {
  std::string name;
  std::string reason;
};

struct Subjects {
  std::vector<Subject> programs;
  std::vector<Omission> omissions;
};

/// Also reads `options.input_files` into `options.given`, and refuses an option that names nothing.
Subjects find_subjects(const loadable::File& file, Options& options);

// uses.cpp

/// The numbers of some unknowns, or of some arguments.
using Set = std::bitset<256>;

std::vector<int> members_of(const Set& set);

/// An extent of a tensor argument, or the value of a scalar one, and what the kernels do with it.
struct Unknown {
  int argument = 0;
  int axis = 0;
  bool sizes_work = false;  ///< a grid or a loop depends on it
  bool is_compared = false;
  bool is_subtracted = false;  ///< from an index
  bool has_zero_index = false;
  bool has_other_index = false;
  bool has_unchecked_index = false;  ///< whose axis is not known
  bool has_index_from_data = false;
  bool has_next_index = false;  ///< some index is another plus one
  Set bounds;                   ///< the unknowns on which its indices depend
};

/// What the kernels do with a tensor's elements.
struct ElementUse {
  bool steers = false;  ///< they reach an index or a loop's bounds
  bool ends_loops = false;
  bool starts_runs = false;  ///< a loop starts at one, or one is subtracted from another
  bool is_atomic = false;
  bool has_strides_read = false;
  Set limits;  ///< the extents that they index
  i64 fixed_limit = std::numeric_limits<i64>::max();
};

struct Uses {
  std::vector<Unknown> unknowns;
  std::vector<int> first_unknown;  ///< of each argument
  std::vector<ElementUse> arguments;

  /// Unknowns that one index is held to; and one with the unknown that bounds its index.
  std::set<std::pair<int, int>> same_index;
  std::set<std::pair<int, int>> same_range;

  std::vector<Set> leaves;  ///< the unknowns in each of the plan's expressions

  /// Whether a tensor's elements `i` and `i + 1` are the ends of run `i`.
  [[nodiscard]] bool holds_offsets(int argument) const;
};

Uses find_uses(const Program& program);

// constraints.cpp

/// A number for each unknown.
using Sizes = std::vector<i64>;

/// For each unknown, the lowest one that is in its group.
using Groups = std::vector<int>;

/// The checks of a program's plan, as constraints on its arguments.
class Constraints {
 public:
  Constraints(const Program& program, const Uses& uses, int sm_count, bool pads_rows);

  std::map<int, i64> fixed;                  ///< unknowns that must have one value
  std::vector<i64> multiples;                ///< for each unknown
  std::set<std::pair<int, int>> equalities;  ///< between unknowns
  std::vector<Set> equations;                ///< the unknowns of each, such as x and y in x = 2 * y

  /// Changes the sizes a little, until they pass or no change helps. A change applies to a whole
  /// group, the first of `groupings` for choice, and never to a fixed unknown.
  void satisfy(Sizes& sizes, const std::vector<Groups>& groupings) const;

  /// With strides that the plan accepts, and made-up addresses.
  [[nodiscard]] std::vector<ir::ArgumentValue> arguments(const Sizes& sizes) const;

  /// Why a launch would be refused.
  [[nodiscard]] std::optional<std::string> refusal(const Sizes& sizes) const;

 private:
  using Axis = std::pair<int, int>;

  void add(ir::ExpressionId condition, const std::vector<bool>& conditions);
  void learn_from(ir::ExpressionId side, ir::ExpressionId other, bool always_holds);
  void lay_out(int argument, const std::vector<i64>& values, ir::ArgumentValue& tensor) const;
  std::vector<i64> evaluate(const Sizes& sizes, std::vector<ir::ArgumentValue>& arguments) const;
  [[nodiscard]] std::set<i64> candidates(ir::ExpressionId condition, const std::vector<i64>& values,
                                         i64 size, i64 multiple) const;

  const ir::Plan& plan_;
  const Uses& uses_;
  ir::Capacity capacity_;
  bool pads_rows_;
  std::vector<ir::ExpressionId> conditions_;  ///< none is a conjunction
  std::map<Axis, ir::ExpressionId> strides_;
  std::map<Axis, i64> stride_multiples_;
};

// sizes.cpp

/// Guesses which unknowns agree, and so gives them all from a few lengths.
class Sizer {
 public:
  Sizer(const Program& program, const Uses& uses, const Given& given,
        const SimulatorOptions& options);

  /// How many lengths there are to choose.
  [[nodiscard]] int lengths() const { return static_cast<int>(free_.size()); }

  /// The groups of unknowns that are taken to agree, but for those that are fixed.
  [[nodiscard]] std::vector<int> open_groups() const;

  /// They satisfy the program's checks if that can be done. `chosen` sets some groups outright.
  [[nodiscard]] Sizes sizes(const std::vector<i64>& lengths,
                            const std::map<int, i64>& chosen = {}) const;

  /// The extent that an out-of-bounds report is about, if no work depends on it and nothing fixes
  /// it.
  [[nodiscard]] std::optional<int> guess_behind(const Report& report) const;

  /// Lengthens that extent if only constants index it. False if it may not.
  bool grow_for(const Report& report);

  [[nodiscard]] bool is_fixed(int unknown) const { return constraints.fixed.contains(unknown); }
  [[nodiscard]] int group_of(int unknown) const { return groupings_.front()[unknown]; }

  Constraints constraints;

 private:
  enum class Role : u8 { fixed, free, product, constant, follower, number };

  void fix_given(const Given& given, Random& random);
  bool tie(Groups& groups, int a, int b) const;
  void tie_by_position();
  [[nodiscard]] Role role_of(int group) const;
  [[nodiscard]] std::optional<i64> fixed_near(int unknown) const;
  [[nodiscard]] i64 surplus(int unknown) const;

  const ir::Plan& plan_;
  const Uses& uses_;
  std::vector<Groups> groupings_;  ///< from the widest to the narrowest
  std::vector<int> free_;
  std::map<int, Role> roles_;  ///< of each widest group
  Sizes least_;                ///< that holds the indices which the user gave
  Sizes own_;                  ///< for groups that follow no length
};

// arguments.cpp

/// The whole numbers from `first` to `second`.
using Range = std::pair<i64, i64>;

Range range_of(DType type);

/// An integer that the type holds, or a boolean. Throws an `InputError`.
i64 parse_whole(const std::string& text, DType type);

/// The bits of a number in the range that `values` gives.
u64 draw_given(const ir::Argument& argument, const Values& values, Random& random);

/// Of an integer tensor's elements, if the user gave those or their range.
std::optional<i64> highest_given(const ir::Argument& argument, const Given& given);

/// What an integer tensor holds unless the user says otherwise.
Range guess_range(const ir::Argument& argument, const ElementUse& use, const Sizes& sizes);

struct Call {
  std::vector<KernelArgument> arguments;
  std::vector<std::string> descriptions;  ///< such as "x = f32[5, 7], standard normal"
};

Call make_call(const Program& program, const Uses& uses, const Given& given, const Sizes& sizes,
               const std::vector<ir::ArgumentValue>& layouts, u64 seed);

// tails.cpp

/// The end of an output, which a run left unwritten.
struct Tail {
  std::string message;
  Sizes whole;  ///< with which nothing is left
};

/// Watches the outputs of one seed's runs.
class TailFinder {
 public:
  TailFinder(const Program& program, const Uses& uses, const Given& given,
             const SimulatorOptions& options, const Sizer& sizer)
      : program_(program), uses_(uses), given_(given), options_(options), sizer_(sizer) {}

  void before_run(const Call& call);

  /// The run was clean, and had the sizes that `lengths` give.
  std::optional<Tail> after_run(const Call& call, const std::vector<i64>& lengths);

 private:
  struct Written;

  [[nodiscard]] std::optional<Written> measure(int number, const Sizes& sizes, u64 data_set) const;
  [[nodiscard]] std::vector<std::map<int, i64>> round_sizes(int number, const Written& part) const;
  [[nodiscard]] std::optional<Tail> study(int number, const std::vector<i64>& lengths) const;

  const Program& program_;
  const Uses& uses_;
  const Given& given_;
  const SimulatorOptions& options_;
  const Sizer& sizer_;
  std::map<int, std::pair<std::string, std::string>> ends_;  ///< each output's first and last bytes
  std::map<int, int> studies_;
};

// trials.cpp

struct Failure {
  Verdict verdict;  ///< a hazard, or incomplete; or clean, with a tail
  u64 seed = 0;
  std::vector<std::string> arguments;
  std::vector<std::string> hints;
  std::optional<Tail> tail;
};

struct Result {
  std::string name;
  std::string shape;
  Target target;
  int runs = 0;
  std::vector<std::string> largest;  ///< the arguments of the run that took most steps
  std::optional<Failure> failure;
  std::optional<std::string> error;  ///< why it could not run, or not compile
  std::optional<Inspection> inspection;
};

Result check(const Subject& subject, const Options& options);

// report.cpp

/// "clean", "hazard", "incomplete", "tail", "warnings" or "error".
std::string status_of(const Result& result, const Options& options);

std::string describe(const Result& result, const Options& options);

/// Throws an `InputError` if a report there would replace another kind of file.
void check_json_destination(const std::string& path);

void write_json(const std::string& file, const std::vector<Result>& results,
                const std::vector<Omission>& omissions, const Options& options);

// checker.cpp

/// `argv[1]` is the file's path, and the options follow. It gives the exit status.
export int check_file(const loadable::File& file, int argc, char** argv);

}  // namespace cubist::checker
