// Runs convolutions, and holds them to the f64 reference.
module;
#include <array>
#include <functional>
#include <optional>

export module conv.harness;

export import cubist.kernels.conv;
export import memory.harness;

export namespace cubist::testing {

struct Layer {
  Extents image;
  Extents filter;
  int groups = 1;
};

/// One for each kernel: im2col, gathered, halo and direct.
inline const std::array<Layer, 4> layers{{{{2, 7, 9, 64}, {72, 3, 3, 64}},
                                          {{2, 7, 9, 16}, {24, 3, 3, 8}, 2},
                                          {{2, 7, 9, 3}, {24, 3, 3, 3}},
                                          {{2, 7, 9, 24}, {24, 3, 3, 1}, 24}}};

/// Calls `run`, and checks every element of `out`. With `is_exact`, only the final rounding may
/// change it, as is so for small whole numbers.
void check_result(const Placed& x, const Placed& weight, const Placed& out,
                  const Conv2dOptions& options, bool is_exact, const std::function<void()>& run);

struct Setting {
  std::optional<Conv2dConfig> config;
  Target target = sm_90a;  ///< to simulate
  bool is_exact = true;
};

/// The same, for a run to a clean verdict of the program for exactly this problem.
void check(const Placed& x, const Placed& weight, const Placed& out, const Conv2dOptions& options,
           const Setting& setting = {});

}  // namespace cubist::testing
