// What happens to a product between the accumulator and the output.
module;
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

export module cubist.kernels.components:epilogue;

import cubist;
import :batches;

export namespace cubist {

/// The axes of a tile along which the product has just one element. An input is not broadcast along
/// them: it may be the output, so only the thread that will write an element may read it.
struct ThinAxes {
  bool rows = false;
  bool columns = false;
};

/// A tensor that an epilogue reads, converted to `C`. Its last two axes match the product's, or are
/// broadcast. It hides its element type from the kernel, which decides how and when to load it.
template <Scalar C>
class EpilogueInput {
 public:
  using Tile = RegisterTile<C>;

  /// A tile that has been requested. Calling it is the first use of what was loaded.
  using Request = std::function<Tile()>;

  /// Whether the tensor is wanted at all. If not, nothing is read, and its tiles are zero.
  using Wanted = std::function<Value<bool>()>;

  template <Scalar T, int Rank>
  EpilogueInput(const In<T, Rank>& tensor, Wanted wanted = always) {
    const InMatrices<T> matrices = tensor;
    const auto varies = [&](int axis) {
      return !matrices.extent(axis).is(1) && !matrices.stride(axis).is(0);
    };
    const bool by_row = varies(-2);
    const bool by_column = varies(-1);
    const auto tile_at = [=](const TilePosition& corner, bool transposed, bool down, bool across) {
      const auto matrix = detail::transposed_if(transposed, matrix_of(matrices, corner.batch));
      const Value<i32> row = down ? corner.row : Value<i32>{0};
      const Value<i32> column = across ? corner.column : Value<i32>{0};
      return matrix.at(select(wanted(), row, Value<i32>{matrix.extent(0)}), column);
    };
    const auto request = [=](const TilePosition& corner, int rows, int columns, bool transposed,
                             const ThinAxes& thin) -> Request {
      const bool down = thin.rows || (transposed ? by_column : by_row);
      const bool across = thin.columns || (transposed ? by_row : by_column);
      const RegisterTile<T> loaded = to_registers(tile_at(corner, transposed, down, across),
                                                  down ? rows : 1, across ? columns : 1);
      auto converted = [loaded] { return cast<C>(loaded); };
      return converted;
    };
    request_ = request;
    const auto element = [=](const TilePosition& at, const Value<bool>& exists) {
      const In<T, 2> matrix = matrix_of(matrices, at.batch);
      const Value<i32> row = select(exists & wanted(), by_row ? at.row : Value<i32>{0}, -1);
      return Value<C>{cast<C>(matrix.load_or({row, by_column ? at.column : Value<i32>{0}}, T{}))};
    };
    element_ = element;
    batches_ = batch_extents(matrices);
    rows_ = by_row ? std::optional{matrices.extent(-2)} : std::nullopt;
    columns_ = by_column ? std::optional{matrices.extent(-1)} : std::nullopt;
    is_scattered_ = by_column && !has_aligned_rows(matrices);
    if (by_row && by_column && sizeof(T) > 1 && tma_can_load(matrices)) {
      tma_element_bytes_ = sizeof(T);
    }
    const auto load = [=](SlotLoads& loads, const SharedTile<u8>& room, const TilePosition& corner,
                          int columns) {
      loads.load(room.reused_as(TileSpec<T>{room.rows(), columns}),
                 tile_at(corner, false, by_row, by_column));
    };
    load_ = load;
    const auto read = [](const SharedTile<u8>& room, const Value<i32>& first_row, int rows,
                         int columns) {
      const SharedTile<T> tile = room.reused_as(TileSpec<T>{room.rows(), columns});
      return cast<C>(to_registers(tile.rows(first_row, rows)));
    };
    read_ = read;
  }

  /// A caller's tensor, for the epilogue of a library call such as `matmul`.
  EpilogueInput(TensorView view) : view_(std::move(view)) {}

  [[nodiscard]] const std::optional<TensorView>& view() const { return view_; }

  void require_fits(Scope& s, const std::vector<Size>& batches, const Size& rows,
                    const Size& columns) const {
    if (view_) {
      refuse(
          "an epilogue in a kernel reads that kernel's tensors, not a TensorView; make it an In "
          "parameter");
    }
    require_batches(s, batches_, batches);
    s.require((rows_.value_or(rows) == rows) & (columns_.value_or(columns) == columns),
              "an epilogue's input of {} x {} does not fit a product of {} x {}", rows_.value_or(1),
              columns_.value_or(1), rows, columns);
  }

  /// Straight into registers. With `transposed`, the corner and the tile are of the transpose.
  [[nodiscard]] Request request(const TilePosition& corner, int rows, int columns, bool transposed,
                                const ThinAxes& thin = {}) const {
    return request_(corner, rows, columns, transposed, thin);
  }

  /// One element, at a position that is each thread's own; zero unless it `exists`.
  [[nodiscard]] Value<C> element(const TilePosition& at, const Value<bool>& exists) const {
    return element_(at, exists);
  }

  /// Whether it may come element by element, which takes many registers.
  [[nodiscard]] bool is_scattered() const { return is_scattered_; }

  /// Whether TMA can bring `columns` of it into rows of `room_bytes`, for the two calls below.
  [[nodiscard]] bool fits_slot(int columns, int room_bytes) const {
    return tma_element_bytes_ != 0 && columns * tma_element_bytes_ <= room_bytes;
  }

  void load(SlotLoads& loads, const SharedTile<u8>& room, const TilePosition& corner,
            int columns) const {
    load_(loads, room, corner, columns);
  }

  [[nodiscard]] Tile read(const SharedTile<u8>& room, const Value<i32>& first_row, int rows,
                          int columns) const {
    return read_(room, first_row, rows, columns);
  }

 private:
  // Not a lambda in the default argument, on which GCC 15 crashes.
  static Value<bool> always() { return Value<bool>{true}; }

  std::function<Request(const TilePosition&, int, int, bool, const ThinAxes&)> request_;
  std::function<Value<C>(const TilePosition&, const Value<bool>&)> element_;
  std::function<void(SlotLoads&, const SharedTile<u8>&, const TilePosition&, int)> load_;
  std::function<Tile(const SharedTile<u8>&, const Value<i32>&, int, int)> read_;
  std::optional<TensorView> view_;
  std::vector<Size> batches_;
  std::optional<Size> rows_;  ///< absent where it is broadcast
  std::optional<Size> columns_;
  int tma_element_bytes_ = 0;
  bool is_scattered_ = false;
};

/// A chain of element-wise functions of the product and of other tensors, computed in `C`. The
/// kernel rounds only its result.
///
///     Epilogue<>{[](auto x, auto mask) { return select(mask > 0, x, 0); }, mask}.then(gelu())
///
/// A function is kept until the kernel calls it, on tiles of any shape, so capture by value.
template <Scalar C = f32>
class Epilogue {
 public:
  using Tile = RegisterTile<C>;
  using Gate = std::function<Tile(const Tile& first_half, const Tile& second_half)>;

  /// Leaves the product as it is.
  Epilogue() = default;

  /// `function(x, tiles...)` gets one tile for each input.
  template <class Function, class... Inputs>
    requires(!std::is_base_of_v<Epilogue, Function>)
  explicit Epilogue(Function function, const Inputs&... inputs)
      : inputs_{EpilogueInput<C>{inputs}...} {
    steps_.push_back({.input_count = sizeof...(Inputs),
                      .apply = spread(std::move(function), std::index_sequence_for<Inputs...>{})});
  }

  [[nodiscard]] Epilogue then(const Epilogue& next) const {
    if (gate_) {
      refuse("nothing can follow the gate of an epilogue; put that into the gate's function");
    }
    Epilogue both = *this;
    both.inputs_.insert(both.inputs_.end(), next.inputs_.begin(), next.inputs_.end());
    both.steps_.insert(both.steps_.end(), next.steps_.begin(), next.steps_.end());
    both.gate_ = next.gate_;
    return both;
  }

  /// A last step that combines the product's two halves of columns, so the output has half as many.
  static Epilogue gated(Gate gate) {
    Epilogue epilogue;
    epilogue.gate_ = std::move(gate);
    return epilogue;
  }

  /// The same functions, of as many other tensors.
  [[nodiscard]] Epilogue reading(std::vector<EpilogueInput<C>> inputs) const {
    if (inputs.size() != inputs_.size()) {
      refuse("this epilogue reads ", inputs_.size(), " tensors, not ", inputs.size());
    }
    Epilogue other = *this;
    other.inputs_ = std::move(inputs);
    return other;
  }

  [[nodiscard]] const std::vector<EpilogueInput<C>>& inputs() const { return inputs_; }
  [[nodiscard]] const Gate& gate() const { return gate_; }

  /// How many columns of the product make one of the output.
  [[nodiscard]] int halves() const { return gate_ ? 2 : 1; }

  template <Scalar T>
  void require_fits(Scope& s, const OutMatrices<T>& out) const {
    for (const EpilogueInput<C>& input : inputs_) {
      input.require_fits(s, batch_extents(out), out.extent(-2), out.extent(-1) * halves());
    }
  }

  /// All but the gate. `tiles` has one for each of `inputs()`.
  [[nodiscard]] Tile apply(Tile x, std::span<const Tile> tiles) const {
    for (const Step& step : steps_) {
      x = step.apply(x, tiles);
      tiles = tiles.subspan(step.input_count);
    }
    return x;
  }

 private:
  struct Step {
    std::size_t input_count;
    std::function<Tile(const Tile&, std::span<const Tile>)> apply;
  };

  template <class Function, std::size_t... I>
  static auto spread(Function function, std::index_sequence<I...> /*inputs*/) {
    auto on_tiles = [function](const Tile& x,
                               [[maybe_unused]] std::span<const Tile> tiles) -> Tile {
      return function(x, tiles[I]...);
    };
    return on_tiles;
  }

  std::vector<EpilogueInput<C>> inputs_;
  std::vector<Step> steps_;
  Gate gate_;
};

}  // namespace cubist
