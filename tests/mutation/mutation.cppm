// Breaks the synchronisation of the shipped kernels, one operation at a time, to see whether the
// simulator notices.
module;
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module mutation;

export import cubist;
import cubist.ir;

export namespace mutation {

using namespace cubist;

/// A kernel, and a problem on which each of its blocks has three tiles and laps its rings twice.
struct Subject {
  using Views = std::span<const TensorView>;

  static std::vector<KernelArgument> in_order(Views views) { return {views.begin(), views.end()}; }

  std::string name;
  Program program;
  int sm_count = 0;
  std::vector<Tensor> tensors;  ///< on the host; the last is the output
  bool is_in_place = false;     ///< whether the kernel reads the output too
  std::function<std::vector<KernelArgument>(Views)> arguments = in_order;
  std::function<bool(Views)> is_right;
};

/// The shipped kernels that synchronise, and whose names match. `*` stands for any text.
std::vector<Subject> catalogue(std::string_view names = "*");

struct Trial {
  Verdict verdict;
  bool is_right = false;  ///< the output; false after a hazard
};

/// `program` is the subject's own, or a mutant of it.
Trial try_on_simulator(const Subject& subject, const Program& program, u64 seed);

/// With the simulator's launch shape. Returns whether the output is right, or throws `DeviceFault`.
bool try_on_gpu(const Subject& subject, Program program, int wait_timeout_ms);

/// Changes the operation at a position of a region.
using Edit = std::function<void(ir::Kernel&, ir::Region&, std::size_t)>;

struct Mutant {
  /// "wgmma_wait 2: deleted" is of the program's second `wgmma_wait`.
  std::string name;
  std::string operation;
  std::string change;
  std::string before;  ///< the nearest operations with an effect, in the program's text
  std::string after;
  std::string source;
  int ordinal = 0;
  Edit edit;

  [[nodiscard]] Program apply(const Program& original) const;
};

std::vector<Mutant> mutants_of(const Program& program);

/// Why some mutants are harmless. Each side is a list of patterns, as the table spells it.
struct Reason {
  std::string subjects;
  std::string mutants;  ///< as `context` spells them
  std::string text;

  [[nodiscard]] bool covers(const std::string& subject, const Mutant& mutant) const;
};

/// "wgmma_wait [warp_sync: deleted] mbarrier_arrive"
std::string context(const Mutant& mutant);

std::vector<Reason> read_reasons(const std::string& path);

struct SurveyOptions {
  int seeds = 20;               ///< for each unmutated kernel
  std::optional<int> sample;    ///< of the mutants; all if absent
  bool has_all_kernels = true;  ///< without them, or with a sample, no total is judged
  u64 seed = 0;                 ///< picks the sample, and the mutants' schedule
};

struct Survey {
  std::string summary;                ///< in Markdown
  std::vector<std::string> failures;  ///< empty if the simulator did all that it should
};

/// Uses every core.
Survey survey(std::span<const Subject> subjects, std::span<const Reason> reasons,
              const SurveyOptions& options);

}  // namespace mutation

namespace mutation {

bool matches(std::string_view pattern, std::string_view text);
std::vector<TensorView> views_of(const std::vector<Tensor>& tensors);

/// A matrix in f64, with each block of `rows` x `columns` multiplied by its scale.
Tensor dequantised(const TensorView& matrix, const TensorView& scales, i64 rows, i64 columns);

/// Each family of kernels lists its subjects here. Only those that are asked for are made.
using Enrol = FunctionRef<void(const std::string& name, FunctionRef<Subject()> make)>;

void enrol_matmuls(Enrol enrol);
void enrol_attention(Enrol enrol);
void enrol_convolutions(Enrol enrol);
void enrol_memory(Enrol enrol);
void enrol_lowering(Enrol enrol);
void enrol_grouped_fp8(Enrol enrol);
void enrol_int4_gemm(Enrol enrol);
void enrol_rope_rms_norm(Enrol enrol);
void enrol_tile_lessons(Enrol enrol);

}  // namespace mutation
