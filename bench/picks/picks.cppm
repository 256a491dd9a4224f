// Measures the configs of random GEMMs, as data for the fit of the GEMM model.
module;
#include <functional>
#include <map>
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

/// A call's inputs, and then its output. Each is dense in some order of its axes.
using Tensors = std::vector<TensorView>;
using Replay = std::function<void()>;

/// Times calls in CUDA graphs, on standard normal tensors that it cuts from a few large pools.
class Timer {
 public:
  /// `pool_size` is in elements.
  explicit Timer(const Rig& rig, i64 pool_size = i64{1} << 30);

  [[nodiscard]] LaunchOptions options() const {
    return {.stream = rig_->stream, .workspace = workspace_};
  }

  /// At the next addresses, which come round again only after the whole pool.
  Tensors next_tensors(const Tensors& layouts);

  /// So many calls, each on tensors of its own.
  Replay capture(const Tensors& layouts, int calls,
                 const std::function<void(const Tensors&)>& call);

  /// Each one's microseconds in each round. They take turns, so that throttling slows all alike.
  [[nodiscard]] std::vector<std::vector<f64>> race(const std::vector<Replay>& replays,
                                                   int rounds) const;

 private:
  struct Pool {
    Tensor memory;
    i64 next = 0;
  };

  const Rig* rig_;
  i64 pool_size_;
  Tensor workspace_;
  std::map<std::pair<DType, bool>, Pool> pools_;
};

/// One problem whose configs are to be timed.
struct Trial {
  GemmDescription gemm;
  std::vector<PipelineConfig> candidates;

  /// Trials of one family share a program wherever they give it the same name.
  std::string family;
  std::function<std::string(const PipelineConfig&)> name_program;
  std::function<Program(const PipelineConfig&)> expand;

  Tensors layouts;
  std::function<std::vector<KernelArgument>(const Tensors&)> arguments;

  std::optional<GemmShape> for_cublas;
};

/// A size from `least` to `most`, rounded up to a multiple.
i64 log_uniform(std::mt19937_64& engine, f64 least, f64 most, i64 multiple);

/// Their programs leave M, N and K to the launch. None is close to one of `avoided`. All are of
/// the family `only`, unless that is empty.
std::vector<Trial> random_gemms(const Target& target, std::mt19937_64& engine, int count,
                                const std::vector<Workload>& avoided, const std::string& only);

std::vector<Trial> random_convolutions(const Target& target, std::mt19937_64& engine, int count,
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
