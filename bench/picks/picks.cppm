// Measures the configs of random GEMMs, as data for the fit of the GEMM model.
module;
#include <functional>
#include <optional>
#include <ostream>
#include <random>
#include <string>
#include <utility>
#include <vector>

export module cubist.bench.picks;

export import cubist.bench.cublas;
export import cubist.bench.toolbox;
export import cubist.kernels.gemm_model;

export namespace cubist::bench {

/// One problem whose configs are to be timed.
struct Trial {
  GemmDescription gemm;
  std::vector<PipelineConfig> candidates;

  /// Trials of one family run the same program for a config.
  std::string family;
  std::function<Program(const PipelineConfig&)> expand;

  /// The layouts of the inputs, and then of the output; and the kernel's arguments for such
  /// tensors.
  std::vector<TensorView> tensors;
  std::function<std::vector<KernelArgument>(const std::vector<TensorView>&)> arguments;

  std::optional<GemmShape> for_cublas;
};

/// Their programs leave M, N and K to the launch. None is close to one of `avoided`.
std::vector<Trial> random_gemms(const Target& target, std::mt19937_64& engine, int count,
                                const std::vector<Workload>& avoided);

/// One trial's times, in microseconds.
struct Ranking {
  GemmDescription gemm;
  std::vector<std::pair<PipelineConfig, f64>> times;
  f64 cublas = 0;  ///< 0 if it was not timed
};

/// Compiles on all cores, the programs that most trials want first, and meanwhile times each trial
/// on those that are ready. It returns after about `seconds`, whether or not all had their turn.
void rank(const Rig& rig, const std::vector<Trial>& trials, f64 seconds,
          const std::function<void(const Ranking&)>& report);

/// Writes a file of JSON lines: the card, and then each ranking after the configs that are new in
/// it.
class RankingWriter {
 public:
  RankingWriter(std::ostream& file, const Device& device);

  void add(const Ranking& ranking);

 private:
  std::ostream* file_;
  std::vector<PipelineConfig> configs_;
};

struct Rankings {
  Target target = sm_90a;  ///< with the card's SMs and bandwidth
  std::vector<Ranking> all;
};

Rankings read_rankings(const std::string& path);

/// A line of JSON for fit.py: each config's time, with the analytic model's terms and features.
std::string estimates_of(const Target& target, const Ranking& ranking);

}  // namespace cubist::bench
