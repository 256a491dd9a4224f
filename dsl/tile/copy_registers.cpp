// Between registers and a tensor, by each thread's own loads and stores.
module;
#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.tile;

import :activity;
import :column_order;
import :convert;
import :digits;
import :node;
import :state;
import :transfer;

namespace cubist::detail {
namespace {

using Strength = Preference::Strength;

constexpr int sector_bytes = 32;

/// The longest aligned run of at most 16 bytes that divides `most`.
int aligned_run(const Window& window, int most) {
  const DType type = window.tensor().type;
  int run = type == DType::boolean ? 1 : std::gcd(most, vector_bytes / size_of(type));
  while (run > 1 && !window.has_aligned_runs(run)) {
    run /= 2;
  }
  return run;
}

bool runs_down_columns(const AnyTensorTile& tile, const TileShape& shape) {
  return shape.rows > 1 && is_column_major(tile.tensor);
}

Preference preference_of(const AnyTensorTile& tile, const TileShape& shape) {
  const bool column_major = runs_down_columns(tile, shape);
  return {.strength = Strength::access,
          .vector = aligned_run({tile, column_major}, column_major ? shape.rows : shape.columns),
          .column_major = column_major};
}

/// Whether a warp's access would use so little of each sector that a conversion is cheaper.
bool is_scattered(const AnyTensorTile& tile, const TileLayout& layout) {
  const int bytes = size_of(tile.tensor.type);
  const bool down = runs_down_columns(tile, {layout.rows, layout.columns});
  const TileLayout along = down ? layout.transposed() : layout;
  // stmatrix and ldmatrix transpose a fragment cheaply, so the threshold is lower for one.
  const int least_bytes = is_fragment(along.transposed()) ? sector_bytes : sector_bytes / 2;
  return tile.tensor.is_global() && Window{tile, down}.tensor().row_alignment() > 0 &&
         along.rows >= warp_size && along.columns * bytes >= sector_bytes &&
         warp_length(along) * bytes < least_bytes && !is_fragment(layout);
}

/// One aligned run of a thread's registers, where it lies in the tensor.
struct Access {
  const Run* run;
  std::vector<Index> at;
  std::optional<Address> address;  ///< absent unless the rows are contiguous memory
  Value<bool> held;                ///< false for the layout's padding
};

/// A tile's runs in a tensor, seen so that the contiguous axis comes last.
class TensorRuns {
 public:
  /// With `row_numbers`, each register's row is that one's, counted from the corner.
  TensorRuns(const AnyTensorTile& tile, const TileLayout& layout, const Bundle* row_numbers)
      : down_(row_numbers == nullptr && runs_down_columns(tile, {layout.rows, layout.columns})),
        window_(tile, down_),
        layout_(down_ ? layout.transposed() : layout),
        placement_(layout_),
        length_(aligned_run(window_, std::gcd(vector_length(layout_), layout_.columns))),
        row_numbers_(row_numbers != nullptr ? registers_in(*row_numbers, layout) : Bundle{}) {}

  [[nodiscard]] int length() const { return length_; }
  [[nodiscard]] int bytes() const { return length_ * size_of(window_.tensor().type); }
  [[nodiscard]] AnyTensor tensor() const { return window_.tensor().unchecked(); }
  [[nodiscard]] Value<bool> is_owner() const { return placement_.is_owner(); }

  /// The addresses in one row are constant distances from its first.
  void for_each(FunctionRef<void(const Access&)> visit) const {
    const StagedPosition& origin = placement_.origin();
    std::optional<int> row;
    std::vector<Index> start;
    std::optional<Address> address;
    for (const Run& run : runs_of(layout_, length_)) {
      const int first = run.registers.front();
      if (std::exchange(row, run.offset.row) != run.offset.row || is_stepwise()) {
        const Value<i32> outer = row_numbers_.values.empty() ? origin.row + run.offset.row
                                                             : Value<i32>{row_numbers_.at(first)};
        start = window_.unlimited_indices(outer,
                                          origin.column + (is_stepwise() ? run.offset.column : 0));
        if (window_.tensor().row_alignment() > 0) {
          address = tensor().address(start);
        }
      }
      const int further = is_stepwise() ? 0 : run.offset.column;
      Access access{.run = &run, .at = moved(start, further), .held = placement_.holds(first)};
      if (address) {
        access.address = address->plus_bytes(further * size_of(window_.tensor().type));
      }
      visit(access);
    }
  }

  /// Calls `whole` if all of the run is in range, and else `one` for each element that is.
  void where_in_range(const Access& access, FunctionRef<void()> whole,
                      FunctionRef<void(const std::vector<Index>&, int)> one) const {
    Scope& s = Scope::current();
    const auto in_range = [&](int element) {
      const std::vector<Index> at = moved(access.at, element);
      return both(both(access.held, window_.is_below_limits(at)), window_.tensor().contains(at));
    };
    if (window_.has_whole_runs(length_)) {
      s.if_(in_range(0), whole);
      return;
    }
    const Value<bool> starts_inside = in_range(0);
    s.if_(starts_inside & in_range(length_ - 1), whole, [&] {
      s.if_(starts_inside, [&] {
        for (int i = 0; i + 1 < length_; ++i) {
          s.if_(in_range(i), [&] { one(moved(access.at, i), i); });
        }
      });
    });
  }

  [[nodiscard]] std::string describe(const char* accesses) const {
    std::string mechanism = concat(bytes(), "-byte ", accesses);
    if (bytes() == vector_bytes || length_ == layout_.columns) {
      return mechanism;
    }
    const AnyTensor& tensor = window_.tensor();
    std::string reason = "that is what a thread holds along the contiguous axis, in " +
                         cubist::describe(down_ ? layout_.transposed() : layout_);
    if (tensor.row_alignment() == 0) {
      reason = "its spec promises no contiguous axis; give it a shape()";
    } else if (tensor.row_alignment() == bytes()) {
      reason = concat("its rows are known to start only at multiples of ", bytes(), " bytes");
    } else if (!window_.has_aligned_runs(2 * length_)) {
      reason = "the corner is not known to be aligned; if it is, say assume_multiple_of()";
    } else if (layout_.columns % (2 * length_) != 0) {
      reason = concat("the tile is ", layout_.columns, " long on the contiguous axis");
    }
    return concat(mechanism, "; not wider, as ", reason);
  }

 private:
  /// Down a column, each element may go through a limit or a map of rows.
  [[nodiscard]] bool is_stepwise() const { return down_ && length_ == 1; }

  static std::vector<Index> moved(std::vector<Index> at, int distance) {
    if (distance != 0) {
      at.back() = add(at.back(), distance);
    }
    return at;
  }

  bool down_;
  Window window_;
  TileLayout layout_;
  Placement placement_;
  int length_;
  Bundle row_numbers_;
};

Bundle load_directly(const AnyTensorTile& from, const TileLayout& layout, const AnyValue& other,
                     const Bundle* row_numbers) {
  const TensorRuns runs{from, layout, row_numbers};
  const DType type = from.tensor.type;
  // Narrow elements stay in 32-bit words, so that no load is unpacked before the next one starts.
  const DType word = size_of(type) > 2 || runs.length() == 1 ? type
                     : runs.bytes() == 2                     ? DType::u16
                                                             : DType::u32;
  const Bundle fill = reinterpret(Bundle::of(other).broadcast_to(runs.length()), word);
  std::vector<std::pair<Run, AnyVariable>> loaded;
  runs.for_each([&](const Access& access) {
    const AnyVariable& words =
        loaded.emplace_back(*access.run, AnyVariable{fill, from.tensor.name}).second;
    words.write(fill);
    const auto whole = [&] {
      words.write(access.address ? access.address->load_bundle(word, fill.size(), runs.bytes())
                                 : runs.tensor().load(access.at, 1));
    };
    runs.where_in_range(access, whole, [&](const std::vector<Index>& at, int i) {
      Bundle line = reinterpret(words.read(), type);
      line.values[i] = runs.tensor().load(at, 1).values.front();
      words.write(reinterpret(line, word));
    });
  });
  Bundle values = Bundle::of(other).broadcast_to(layout.registers());
  for (const auto& [run, words] : loaded) {
    const Bundle line = reinterpret(words.read(), type);
    for (int i = 0; i < runs.length(); ++i) {
      values.values[run.registers[i]] = line.values[i];
    }
  }
  remark(concat("copy from ", from.tensor.name, " to registers: ", runs.describe("loads")));
  return values;
}

std::string store_directly(const AnyTensorTile& to, const Registers& tile,
                           std::optional<AtomicOp> reduce, const Bundle* row_numbers) {
  const TensorRuns runs{to, tile.layout, row_numbers};
  const auto put = [&](const std::optional<Address>& address, const std::vector<Index>& at,
                       const Bundle& line) {
    const int bytes = line.size() * size_of(line.type());
    if (reduce) {
      atomic_reduce(*reduce, address ? *address : runs.tensor().address(at), line, bytes);
    } else if (address) {
      address->store_bundle(line, bytes);
    } else {
      runs.tensor().store(at, line);
    }
  };
  Scope::current().if_(runs.is_owner(), [&] {
    runs.for_each([&](const Access& access) {
      const Bundle line = Bundle::generate(
          runs.length(), [&](int i) { return tile.values.at(access.run->registers[i]); });
      runs.where_in_range(
          access, [&] { put(access.address, access.at, line); },
          [&](const std::vector<Index>& at, int i) { put({}, at, Bundle::of(line.values[i])); });
    });
  });
  return runs.describe(reduce ? "atomics" : "stores");
}

/// Whether the team has loaded this memory with other threads than those that now store it.
bool changes_hands(const AnyTensor& tensor, const TileLayout& layout) {
  return std::ranges::any_of(current_role().writable_loads, [&](const WritableLoad& load) {
    return load.tensor == tensor.name && (load.layout != layout || is_replicated(layout));
  });
}

}  // namespace

Bundle copy_to_registers(const AnyTensorTile& from, int rows, int columns,
                         const std::optional<AnyValue>& other, const Bundle* row_numbers) {
  Window{from, false}.check_does_not_round();
  const TileShape shape{rows, columns, from.tensor.type};
  warps_for(rows, columns);
  promise_whole_team();
  promise_same_in_team(from);
  const Preference wish = preference_of(from, shape);
  const AnyValue fill = other.value_or(AnyValue::constant(shape.type, 0));
  const std::optional numbers = row_numbers != nullptr ? std::optional{*row_numbers} : std::nullopt;
  if (std::holds_alternative<Address>(from.tensor.storage)) {
    ++activity().shared_reads;
  }

  std::vector<WritableLoad>* loads = &current_role().writable_loads;
  const std::size_t entry = loads->size();
  const std::optional<std::string> written_as = from.tensor.written_as();
  if (written_as) {
    loads->push_back({.tensor = *written_as});
  }
  const auto load = [=](const TileLayout& layout) {
    const TileLayout own = is_scattered(from, layout) ? layout_for(shape, wish) : layout;
    if (written_as) {
      (*loads)[entry].layout = own;
    }
    return convert_layout({own, load_directly(from, own, fill, numbers ? &*numbers : nullptr)},
                          layout);
  };
  // The user's functions, and whatever they refer to, may be gone by the tile's first use.
  if (!from.row_maps.empty() || std::holds_alternative<ComputedStorage>(from.tensor.storage)) {
    const TileLayout layout = default_layout(shape, wish);
    return with_order(fixed_tile(layout, load(layout)), {ColumnOrder::Kind::plain});
  }
  // A second layout of a constant vector is cheaper to load again than to convert.
  return with_order(lazy_tile(shape, {.make = load,
                                      .prefer = [wish] { return wish; },
                                      .repeats = !written_as && (rows == 1 || columns == 1),
                                      .depth = numbers ? node_of(*numbers)->depth() + 1 : 0}),
                    {ColumnOrder::Kind::plain});
}

void copy_to_tensor(const AnyTensorTile& to, const Bundle& from, std::optional<AtomicOp> reduce,
                    const Bundle* row_numbers, const StoreOptions& options) {
  if (!to.tensor.writable) {
    refuse(to.tensor.name, " is read-only; declare it Out or InOut");
  }
  Window{to, false}.check_does_not_round();
  check_plain_columns(from, "copy()");
  const Node node = node_of(from);
  promise_whole_team();
  promise_same_in_team(to);
  const Preference own = node->preference();
  const Preference wish = preference_of(to, node->shape());
  TileLayout layout = layout_for(node->shape(), merged(own, wish));
  if (is_scattered(to, layout)) {
    layout = layout_for(node->shape(), wish);
  }
  const Registers tile{layout, node->in(layout)};

  // So that `y = y + x` is right whichever layouts its load and its store have.
  const bool needs_barriers = changes_hands(to.tensor, layout);
  if (needs_barriers) {
    sync_team();
  }
  const auto by_threads = [&](const std::string& obstacle) {
    remark(concat("copy from registers to ", to.tensor.name, ": ",
                  store_directly(to, tile, reduce, row_numbers),
                  obstacle.empty() ? "" : "; not by TMA, as " + obstacle));
  };
  if (is_fragment(layout) && row_numbers == nullptr) {
    store_fragments(to, tile, reduce, options, by_threads);
  } else {
    by_threads({});
  }
  if (needs_barriers && is_inside_loop()) {
    sync_team();
  }
}

}  // namespace cubist::detail
