// Random numbers.
module;
#include <boost/hana/define_struct.hpp>
#include <compare>
#include <optional>
#include <vector>

export module cubist.kernels.memory:random;

import cubist.operation;
import :tiling;

export namespace cubist {

/// Uniform on [0, 1), or standard normal.
enum class Distribution : u8 { uniform, normal };

/// An element depends only on these and on its place in row-major order.
struct RandomKey {
  u64 seed = 0;
  u64 sequence = 0;  ///< change it to draw again with one seed

  /// One u64 or i64 on the device: the counter to start from. The call moves it past those that it
  /// used, so each call, and each replay of a CUDA graph, draws new numbers. A capture needs it.
  std::optional<TensorView> offset;
};

/// Fills `out` with random numbers, which depend only on the key and on their row-major index.
void fill_random(const Device& device, Distribution distribution, const RandomKey& key,
                 const TensorView& out, Stream stream = nullptr);
MemoryJob random_job(Distribution distribution, const RandomKey& key, const TensorView& out);

}  // namespace cubist

export namespace cubist::library {

struct FillRandom {
  static constexpr auto name = "fill_random";
  static constexpr auto summary = "out = uniform or standard normal numbers, from Philox4x32-10";

  /// Element `i` comes from word `i % 4` of counter `offset + i / 4`.
  static constexpr int words_per_counter = 4;

  template <class As>
  struct Operands {
    BOOST_HANA_DEFINE_STRUCT(Operands, (op::Number<As>, seed), (op::Number<As>, sequence),
                             (std::optional<op::InputOutput<As>>, offset), (op::Output<As>, out));
  };

  struct Settings {
    Distribution distribution = Distribution::uniform;
    u64 seed = 0;
    u64 sequence = 0;

    static constexpr auto list = op::settings(
        op::setting("distribution", &Settings::distribution).among("uniform normal"),
        op::setting("seed", &Settings::seed), op::setting("sequence", &Settings::sequence));
  };

  struct Problem : Operands<op::Forms> {
    Distribution distribution = Distribution::uniform;
    bool has_fixed_length = false;  ///< whether the last axis is the one that was given as the last

    friend std::strong_ordering operator<=>(const Problem&, const Problem&) = default;
    friend bool operator==(const Problem&, const Problem&) = default;
  };
  using Config = MemoryTiling;

  static Problem check(Operands<op::Views>& x, const Settings& settings);
  static Problem dynamic(Problem problem, op::Range range);
  static std::vector<Config> candidates(const Target& target, const Problem& problem);
  static void kernel(Scope& s, const Problem& problem, const Config& tiling,
                     const Operands<op::Staged>& x);
  static op::Reference reference(const Operands<op::Views>& x, const Settings& settings);
  static std::vector<op::FixedOption> options(const Problem& problem);
  static void fill(const Operands<op::Views>& on_host, const Settings& settings);
  static const char* objection_to_capture(const Problem& problem);

  /// The bits of a uniform number: as many as its type holds, so that nothing rounds up to 1.
  static int digits_of(DType dtype) {
    return dtype == DType::f32 ? 24 : (dtype == DType::f16 ? 11 : 8);
  }
};

}  // namespace cubist::library
