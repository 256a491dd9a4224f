// Seeded extents, teams and layouts for the tests of register tiles, and matrices on the host.
module;
#include <array>
#include <functional>
#include <random>
#include <string>
#include <vector>

export module cubist.tile_cases;

export import cubist.tile_harness;

export namespace cubist::testing {

struct Matrix {
  int rows = 0;
  int columns = 0;
  std::vector<f64> values;

  static Matrix of(int rows, int columns, const std::function<f64(int, int)>& element) {
    Matrix matrix{rows, columns, {}};
    for (int i = 0; i < rows * columns; ++i) {
      matrix.values.push_back(element(i / columns, i % columns));
    }
    return matrix;
  }

  f64 operator()(int row, int column) const { return values[row * columns + column]; }

  [[nodiscard]] Matrix transposed() const {
    return of(columns, rows, [&](int row, int column) { return (*this)(column, row); });
  }
};

/// One tile of small integers in one team. The even seeds give it a layout, and the odd ones leave
/// that to its first use.
class TileCase {
 public:
  explicit TileCase(int seed) : seed_(seed), random_(seed) {
    constexpr std::array extents{1, 1, 2, 3, 7, 8, 16, 24, 33, 64, 100};
    constexpr std::array teams{1, 2, 3, 4, 4, 6, 8, 12, 16};
    rows = extents[pick(extents.size())];
    columns = rows <= 3 && pick(2) == 0 ? 500 + pick(600) : extents[pick(extents.size())];
    warps = teams[pick(teams.size())];
    input_ = integers_on(device_, DType::f32, {rows, columns}, seed, 20);
    x = {rows, columns, values_on(device_, input_)};
  }

  int pick(std::size_t count) { return static_cast<int>(random_() % count); }

  [[nodiscard]] std::string describe() const {
    return "seed " + std::to_string(seed_) + ": " + std::to_string(rows) + " x " +
           std::to_string(columns) + " in " + std::to_string(warps) + " warps";
  }

  /// A fragment or a blocked layout, either way round.
  TileLayout any_layout(int row_count, int column_count) {
    const bool is_turned = pick(3) == 0 && column_count <= 100;
    const int down = is_turned ? column_count : row_count;
    const int across = is_turned ? row_count : column_count;
    const std::array threads_across{0, 0, 8, 32, warps * warp_size};
    const TileLayout layout =
        pick(3) == 0 && across <= 100
            ? TileLayout::fragment(down, across, warps, pick(2) == 0 ? 1 : warps)
            : TileLayout::blocked(down, across, warps, 1 << pick(4),
                                  threads_across[pick(down <= 24 ? 5 : 3)]);
    return is_turned ? layout.transposed() : layout;
  }

  /// What the tile that `function` gives holds. A few cases are also compiled.
  Matrix result_of(const std::function<RegisterTile<f32>(const RegisterTile<f32>&)>& function,
                   int row_count, int column_count) {
    const auto kernel = [&](Scope& s, In<f32, 2> from, Out<f32, 2> to) {
      s.grid(1, warps * warp_size);
      const RegisterTile<f32> loaded = to_registers(from.at(0, 0), rows, columns);
      const RegisterTile<f32> result =
          function(seed_ % 2 == 0 ? loaded.with_layout(any_layout(rows, columns)) : loaded);
      s.require((to.extent(0) == result.rows()) & (to.extent(1) == result.columns()), "extents");
      copy(to.at(0, 0), result);
    };
    const Tensor output = zeros_on(device_, DType::f32, {row_count, column_count});
    const Program program = expand(seed_ % 3 == 0 ? sm_80 : sm_90a, kernel, input_, output);
    if (seed_ == 1) {
      run(device_, program, input_, output);
    } else {
      device_.load(program)(input_, output);
    }
    return {row_count, column_count, values_on(device_, output)};
  }

  int rows = 0;
  int columns = 0;
  int warps = 0;
  Matrix x;

 private:
  int seed_;
  std::mt19937 random_;
  Device device_ = test_device();
  Tensor input_;
};

/// Fewer on a GPU, which compiles each.
int case_count(int on_simulator) {
  return test_device().is_simulator() ? on_simulator : 6;
}

}  // namespace cubist::testing
