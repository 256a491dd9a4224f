module;
#include <algorithm>
#include <bit>
#include <deque>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;
import :convert;
import :digits;
import :node;
import :state;

namespace cubist::detail {
namespace {

/// A larger conversion goes through shared memory in pieces.
constexpr int piece_bytes = 16384;

/// Where one register of the new tile comes from, over all the team's threads.
struct Move {
  std::vector<int> registers;
  std::optional<int> lane_mask;  ///< if each lane takes from its own number XOR this
};

/// The thread, and the register, that holds a position: one term for its row and one for its
/// column.
class Owners {
 public:
  explicit Owners(const TileLayout& layout)
      : of_row_(layout.rows), of_column_(layout.columns), replica_(layout.warps() * warp_size) {
    for (const Digit& digit : thread_digits(layout)) {
      add(digit, &Owner::thread);
      for (int thread = 0; digit.replicates() && thread < std::ssize(replica_); ++thread) {
        replica_[thread] += digit.of(thread) * digit.step;
      }
    }
    for (const Digit& digit : register_digits(layout)) {
      add(digit, &Owner::place);
    }
  }

  struct Owner {
    int thread = 0;
    int place = 0;
  };

  /// Of several, the one nearest to `thread`.
  [[nodiscard]] Owner of(const Position& at, int thread) const {
    const Owner& row = of_row_[at.row];
    const Owner& column = of_column_[at.column];
    return {.thread = row.thread + column.thread + replica_[thread],
            .place = row.place + column.place};
  }

 private:
  void add(const Digit& digit, int Owner::* term) {
    std::vector<Owner>& table = digit.row != 0 ? of_row_ : of_column_;
    for (int index = 0; !digit.replicates() && index < std::ssize(table); ++index) {
      table[index].*term += digit.at(Position{index, index}) * digit.step;
    }
  }

  std::vector<Owner> of_row_;
  std::vector<Owner> of_column_;
  std::vector<int> replica_;
};

bool is_inside(const TileLayout& tile, const Position& at) {
  return at.row >= 0 && at.row < tile.rows && at.column >= 0 && at.column < tile.columns;
}

/// The moves, or why shared memory is needed.
using Plan = std::variant<std::vector<Move>, const char*>;

Plan plan_moves(const TileLayout& from, const TileLayout& to, const PositionMap& map) {
  if (!map.on_host) {
    return "only the device knows the positions";
  }
  const Owners owners{from};
  const std::vector<Position> origins = thread_origins(to);
  std::vector<Move> moves;
  int shuffles = 0;
  for (const Position& offset : register_offsets(to)) {
    Move& move = moves.emplace_back();
    for (int thread = 0; thread < std::ssize(origins); ++thread) {
      const Position at{origins[thread].row + offset.row, origins[thread].column + offset.column};
      const Position source = map.on_host(at);
      if (!is_inside(to, at) || !is_inside(from, source)) {
        continue;
      }
      const auto [owner, place] = owners.of(source, thread);
      if (owner / warp_size != thread / warp_size) {
        return "elements move between warps";
      }
      const bool keeps_mask = move.registers.empty() || move.lane_mask == (owner ^ thread);
      move.lane_mask = keeps_mask ? std::optional{owner ^ thread} : std::nullopt;
      if (std::ranges::find(move.registers, place) == move.registers.end()) {
        move.registers.push_back(place);
      }
    }
    shuffles += move.lane_mask == 0 ? 0 : static_cast<int>(move.registers.size());
    if (shuffles > 4 * to.registers() + 8) {
      return "each element would take more than four shuffles";
    }
  }
  return moves;
}

AnyValue make_move(const Registers& from, const Move& move, FunctionRef<StagedPosition()> source) {
  if (move.registers.empty()) {
    return AnyValue::constant(from.values.type(), 0);
  }
  if (move.registers.size() == 1 && move.lane_mask == 0) {
    return from.values.at(move.registers.front());
  }
  const StagedPosition at = source();
  Value<i32> lane = 0;
  for (const Digit& digit : thread_digits(from.layout)) {
    if (digit.is_of_lanes()) {
      lane += (digit.replicates() ? own_digit(digit) : digit.at(at)) * digit.step;
    }
  }
  Value<i32> wanted = 0;
  for (const Digit& digit : register_digits(from.layout)) {
    wanted += digit.at(at) * digit.step;
  }
  std::optional<Bundle> chosen;
  for (const int place : move.registers) {
    Bundle value = Bundle::of(from.values.at(place));
    if (move.lane_mask != 0) {
      value = move.lane_mask ? shuffle(ir::ShuffleMode::butterfly, value, *move.lane_mask)
                             : shuffle(ir::ShuffleMode::index, value, lane & 31);
    }
    chosen = chosen ? choose((wanted == place).bundle(), value, *chosen) : value;
  }
  return chosen->values.front();
}

/// By `plan_moves` if it finds a way, and else by `through_shared`.
Bundle move_elements(const std::string& what, const Registers& from, const TileLayout& to,
                     const PositionMap& map, FunctionRef<Bundle(const Registers&)> through_shared) {
  const Plan plan = plan_moves(from.layout, to, map);
  const DType type = from.values.type();
  const auto report = [&](const std::string& way) {
    remark(concat(what, " of ", to.rows, " x ", to.columns, " ", name_of(type),
                  from.layout == to ? " in " : " from " + describe(from.layout) + " to ",
                  describe(to), ": ", way));
  };
  if (const auto* reason = std::get_if<const char*>(&plan)) {
    report(concat("through shared memory, with two barriers; not by shuffles, as ", *reason));
    const DType stored = type == DType::boolean ? DType::u8 : type;
    return convert(through_shared({from.layout, convert(from.values, stored)}), type);
  }
  const auto& moves = std::get<std::vector<Move>>(plan);
  const auto stays = [](const Move& move) { return move.registers.empty() || move.lane_mask == 0; };
  if (!std::ranges::all_of(moves, stays)) {
    report("by shuffles; not in registers, as elements move between lanes");
  } else if (what == "conversion") {
    report("in registers");
  }
  const Placement placement{to};
  return Bundle::generate(to.registers(), [&](int place) {
    return make_move(from, moves[place],
                     [&] { return map.staged(placement.position(place), place); });
  });
}

AnySharedTile scratch_tile(DType type, int rows, int columns, bool column_major) {
  TileFormat format{.type = type, .rows = rows, .columns = columns, .column_major = column_major};
  // A swizzled tile is stored in groups of 8 rows, which a few long ones would not fill.
  format.padded = !format.is_vector() && format.outer() < 8;
  const int bytes = format.padded ? format.outer() * format.row_bytes() : format.bytes();
  return {.start = team_scratch(bytes),
          .storage = format,
          .outer = format.outer(),
          .inner = format.inner()};
}

bool lies_down_columns(const TileLayout& layout) {
  return vector_length(layout.transposed()) > vector_length(layout);
}

/// The smaller of the two tiles goes through the team's scratch memory.
Bundle shift_through_shared(const Registers& from, const TileLayout& to,
                            const StagedPosition& shift) {
  const bool is_part = to.rows <= from.layout.rows && to.columns <= from.layout.columns;
  const TileLayout& smaller = is_part ? to : from.layout;
  const AnySharedTile tile =
      scratch_tile(from.values.type(), smaller.rows, smaller.columns,
                   smaller.rows > 1 && (smaller.columns == 1 ||
                                        (lies_down_columns(to) && lies_down_columns(from.layout))));
  sync_team();
  write_shared(tile, from, is_part ? shift : StagedPosition{});
  sync_team();
  Registers result{.layout = to};
  read_shared(tile, result, is_part ? StagedPosition{} : StagedPosition{-shift.row, -shift.column});
  return result.values;
}

/// The columns after which a layout's threads repeat.
int column_period(const TileLayout& layout) {
  int period = 1;
  for (const Digit& digit : thread_digits(layout)) {
    period = std::max(period, digit.column * digit.extent);
  }
  return period;
}

/// The registers that hold `count` columns from `first`, a multiple of the period.
std::vector<int> registers_of_columns(const TileLayout& layout, int first, int count) {
  const Digits digits = register_digits(layout);
  std::vector<int> places;
  for (Position offset : register_offsets(resized(layout, layout.rows, count))) {
    offset.column += first;
    int& place = places.emplace_back();
    for (const Digit& digit : digits) {
      place += digit.at(offset) * digit.step;
    }
  }
  return places;
}

Bundle convert_through_shared(const Registers& from, const TileLayout& to, bool may_turn = true) {
  const DType type = from.values.type();
  const int period = std::lcm(std::lcm(column_period(from.layout), column_period(to)), 8);
  const int piece = std::max(piece_bytes / (to.rows * period * size_of(type)), 1) * period;
  if (to.rows * to.columns * size_of(type) <= piece_bytes || (piece >= to.columns && !may_turn)) {
    return shift_through_shared(from, to, {});
  }
  if (piece >= to.columns) {
    return convert_through_shared({from.layout.transposed(), from.values}, to.transposed(), false);
  }
  Bundle result = Bundle::of(AnyValue::constant(type, 0)).broadcast_to(to.registers());
  for (int first = 0; first < to.columns; first += piece) {
    const int count = std::min(piece, to.columns - first);
    const std::vector<int> sources = registers_of_columns(from.layout, first, count);
    const Bundle part = Bundle::generate(static_cast<int>(sources.size()),
                                         [&](int i) { return from.values.at(sources[i]); });
    const Bundle moved = convert_through_shared({resized(from.layout, to.rows, count), part},
                                                resized(to, to.rows, count), may_turn);
    // A piece's padding may wrap round to the registers of an earlier piece.
    const std::vector<int> places = registers_of_columns(to, first, count);
    for (int i = 0; const Position& offset : register_offsets(resized(to, to.rows, count))) {
      if (offset.column < count) {
        result.values[places[i]] = moved.values[i];
      }
      ++i;
    }
  }
  return result;
}

PositionMap shifted_by(const StagedPosition& shift) {
  PositionMap map{.staged = [shift](const StagedPosition& at, int /*place*/) {
    return StagedPosition{at.row + shift.row, at.column + shift.column};
  }};
  if (shift.row.known() && shift.column.known()) {
    map.on_host = [row = *shift.row.known(), column = *shift.column.known()](const Position& at) {
      return Position{at.row + row, at.column + column};
    };
  }
  return map;
}

}  // namespace

Bundle convert_layout(const Registers& from, const TileLayout& to) {
  if (from.layout == to) {
    return from.values;
  }
  return move_elements("conversion", from, to, shifted_by({}),
                       [&](const Registers& stored) { return convert_through_shared(stored, to); });
}

Bundle shift_elements(const Registers& from, const TileLayout& to, const StagedPosition& shift) {
  return move_elements("part", from, to, shifted_by(shift), [&](const Registers& stored) {
    return shift_through_shared(stored, to, shift);
  });
}

bool shifts_within_warps(const TileLayout& from, const TileLayout& to,
                         const StagedPosition& shift) {
  return std::holds_alternative<std::vector<Move>>(plan_moves(from, to, shifted_by(shift)));
}

Bundle permute_elements(const char* what, const Registers& from, const TileLayout& to,
                        const PositionMap& map, int run) {
  return move_elements(what, from, to, map, [&](const Registers& stored) {
    const AnySharedTile tile = share(stored);
    const DType type = stored.values.type();
    const int length = std::gcd(std::gcd(run, vector_length(to)), vector_bytes / size_of(type));
    const Placement placement{to};
    Bundle result = Bundle::of(AnyValue::constant(type, 0)).broadcast_to(to.registers());
    for (const Run& part : runs_of(to, length)) {
      const int first = part.registers.front();
      const StagedPosition at = map.staged(placement.position(first), first);
      const Value<bool> holds = placement.holds(first);
      const Bundle line = tile.element(select(holds, at.row, 0), select(holds, at.column, 0))
                              .load_bundle(type, length, length * size_of(type));
      for (int i = 0; i < length; ++i) {
        result.values[part.registers[i]] = line.values[i];
      }
    }
    return result;
  });
}

AnySharedTile share(const Registers& from) {
  const AnySharedTile tile = scratch_tile(from.values.type(), from.layout.rows, from.layout.columns,
                                          from.layout.columns == 1);
  sync_team();
  write_shared(tile, from);
  sync_team();
  return tile;
}

Address team_scratch(int bytes) {
  constexpr int alignment = 1024;
  const Team team = current_team();
  std::optional<Scratch>& scratch = current_role().scratch;
  if (!scratch) {
    const std::size_t role = kernel_tile_state().roles.size() - 1;
    const std::string name =
        current_role().team ? concat("tile scratch of role ", role) : std::string{"tile scratch"};
    const AnyTensor buffer = Scope::allocate_shared(name, DType::u8, {vector_bytes}, alignment);
    scratch.emplace(Scratch{.name = name, .start = std::get<Address>(buffer.storage)});
    if (team.count > 1) {
      scratch->pitch = kernel_counter("scratch_pitch", 0);
    }
  }
  if (bytes > scratch->bytes) {
    const int unit = scratch->pitch ? alignment : vector_bytes;
    scratch->bytes = static_cast<int>(ceil_div(bytes, unit)) * unit;
    grow_shared(scratch->name, team.count * scratch->bytes);
    if (scratch->pitch) {
      // The last of these writes counts, so earlier uses get the final size too.
      at_entry([&] { scratch->pitch->write(Value<u32>{scratch->bytes}.bundle()); });
    }
  }
  return scratch->pitch ? scratch->start.plus_bytes(cast<u32>(team.index) * read(*scratch->pitch))
                        : scratch->start;
}

}  // namespace cubist::detail
