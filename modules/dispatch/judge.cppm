module;
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module cubist.dispatch:judge;

import cubist.runtime;

export namespace cubist {

/// One way to do a piece of work.
struct Candidate {
  std::string name;  ///< what tables call it

  /// Several may run at once, on threads of the judge's own.
  std::function<Program()> expand;
};

enum class Standing : u8 {
  ranked,
  refused,  ///< it does not expand, compile or launch for these arguments
  wrong,
  faulted,
  hung,
};

std::string_view name_of(Standing standing);

/// What the judge found out about one candidate.
struct Score {
  std::string name;
  Standing standing = Standing::ranked;
  f64 us = 0;          ///< the median for one launch
  f64 error = 0;       ///< relative, in the Frobenius norm; 0 without a `reference`
  std::string reason;  ///< why it is not ranked
  std::string code;    ///< a hash of its program, and of how that was checked

  friend bool operator==(const Score&, const Score&) = default;
};

enum class Criterion : u8 {
  fastest,
  most_accurate,  ///< and of those, the fastest
  balanced,       ///< the least time * (1 + 100 * error)
};

/// Puts the best first, and those that are not ranked last. Ties keep their order.
void rank_by(Criterion criterion, std::vector<Score>& scores);

/// The right value of an element of an output. Elements count with the last index running fastest.
struct ExactValue {
  int argument = 0;
  i64 element = 0;
  f64 value = 0;
};

struct TuningProgress {
  std::string stage;  ///< "compiling", "checking" or "timing"
  int done = 0;
  int total = 0;
  std::string running;  ///< the candidate that goes on the device next; often none
};

/// Writes to stderr: one line that changes on a terminal, and a line for each stage elsewhere.
void print_progress(const TuningProgress& progress);

struct TuningOptions {
  Criterion criterion = Criterion::fastest;

  /// Judges only so many candidates, from the front.
  std::optional<int> shortlist;

  /// Judges even if the table already has these very programs, so checked, on this problem.
  bool again = false;

  /// The stream that writes the arguments. It is waited for, and must not be in a capture.
  Stream stream = nullptr;

  /// Takes only the arguments' layouts. A view with no memory behind it is always filled so.
  bool random_inputs = false;

  /// Gives some or all elements of the outputs, from the arguments in host memory.
  std::function<std::vector<ExactValue>(std::span<const KernelArgument> on_host)> reference;

  /// How far an element may be off, over its own size plus its tensor's root mean square.
  /// The default depends on the type, and is 0 for integers.
  std::optional<f64> tolerance;

  int threads = 0;  ///< that compile; 0 for one on each processor

  /// Called by one thread at a time.
  std::function<void(const TuningProgress&)> progress;

  /// Candidates that keep these scores, and are not run.
  std::vector<Score> known_failures;

  /// Changes the judge's host copies of the arguments, where random values would not do.
  std::function<void(std::span<const KernelArgument> on_host)> fill;
};

/// Compiles the candidates, checks them and times the right ones, all on copies of the arguments.
/// The scores come best first. A fault on a GPU throws a `DeviceFault`: see `tune_isolated`.
std::vector<Score> judge(const Device& device, std::span<const Candidate> candidates,
                         std::span<const KernelArgument> arguments,
                         const TuningOptions& options = {});

}  // namespace cubist

namespace cubist {

/// Sixteen hexadecimal digits.
std::string fingerprint(std::string_view text);

/// A score's `code`. A verdict holds only for the tolerance and the kind of check that gave it.
std::string fingerprint(const Program& program, const TuningOptions& options);

/// Throws an `InputError` unless there are some, each with a name of its own.
void check_names(std::span<const Candidate> candidates);

/// Those that the options ask for. Throws an `InputError` for options that cannot be used.
std::span<const Candidate> shortlisted(const Device& device, std::span<const Candidate> candidates,
                                       const TuningOptions& options);

}  // namespace cubist
