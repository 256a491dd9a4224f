// Pooling of [N, H, W, C].
module;
#include <array>
#include <compare>
#include <optional>
#include <string>
#include <vector>

export module cubist.kernels.memory:pool;

import cubist.operation;
import :tiling;

export namespace cubist {

enum class Pooling : u8 { max, average };

/// Each pair is the height, then the width.
struct PoolOptions {
  std::array<int, 2> window{2, 2};
  std::optional<std::array<int, 2>> stride;  ///< the window, unless given
  std::array<int, 2> padding{0, 0};          ///< at most half of the window
  bool counts_padding = true;                ///< in an average's divisor
  bool exact = false;  ///< compiles for this very batch; a job takes it in `run`
};

Extents pool_extents(const TensorView& x, const PoolOptions& options);

/// The maximum or the average over each window of `x`, which is [N, H, W, C].
void pool(const Device& device, Pooling pooling, const TensorView& x, const TensorView& out,
          const PoolOptions& options = {}, Stream stream = nullptr);
MemoryJob pool_job(Pooling pooling, const TensorView& x, const TensorView& out,
                   const PoolOptions& options = {});

}  // namespace cubist

export namespace cubist::library {

struct Pool {
  static constexpr auto name = "pool";
  static constexpr auto summary = "out = the max or the average of each window of x [N, H, W, C]";

  template <class As>
  using Operands = UnaryOperands<As>;

  struct Settings {
    Pooling pooling = Pooling::max;
    std::array<int, 2> window{2, 2};
    std::optional<std::array<int, 2>> stride;
    std::array<int, 2> padding{0, 0};
    bool ignores_padding = false;

    static constexpr auto list = op::settings(
        op::setting("pooling", &Settings::pooling, "What to take of a window").among("max average"),
        op::setting("window", &Settings::window, "Its height and width"),
        op::setting("stride", &Settings::stride, "Between windows (default: the window)"),
        op::setting("padding", &Settings::padding, "On each side; at most half of the window"),
        op::setting("ignore_padding", &Settings::ignores_padding,
                    "Leave the padding out of an average's divisor"));

    friend std::strong_ordering operator<=>(const Settings&, const Settings&) = default;
    friend bool operator==(const Settings&, const Settings&) = default;
  };

  struct Sizes {
    int images = 0;
    int height = 0;
    int width = 0;
    int channels = 0;

    static constexpr auto list =
        op::settings(op::setting("n", &Sizes::images, "Images in x").required(),
                     op::setting("h", &Sizes::height, "Their height").required(),
                     op::setting("w", &Sizes::width, "Their width").required(),
                     op::setting("c", &Sizes::channels, "Their channels").required());
  };

  struct Problem : Operands<op::Forms> {
    Settings settings;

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
  static Operands<op::Views> example(const Sizes& sizes, const op::ExampleTypes& types,
                                     const Settings& settings);
  static std::vector<op::FixedOption> options(const Problem& problem);
  static std::string formula(const Operands<op::Views>& x, const Settings& settings);
};

}  // namespace cubist::library
