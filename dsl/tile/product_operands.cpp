// Picks a product's instruction, and moves each operand that it cannot read in place: A to
// registers, and B to the team's scratch memory.
module;
#include <algorithm>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;
import :convert;
import :digits;
import :node;
import :product;

namespace cubist::detail {
namespace {

/// Why neither ldmatrix nor FMA's loads can read `rows` x `depth` of an MN x K operand, or null.
const char* load_obstacle(const AnySharedTile& operand, int rows, int depth, bool by_fma) {
  if (operand.rows() != rows || operand.columns() != depth) {
    return "needs padding; give the shared tile whole instructions of K, and 8 columns at a time";
  }
  if (!operand.is_whole_matrices()) {
    return "is not known to start at a multiple of 16 bytes";
  }
  const bool needs_k_major = operand.element_bytes() != 2 && !by_fma;
  return needs_k_major && operand.storage.column_major ? "is not contiguous along K" : nullptr;
}

/// The same for wgmma, which would also truncate f32.
const char* descriptor_obstacle(const AnySharedTile& operand) {
  return operand.storage.type == DType::f32 ? "must be rounded to tf32" : wgmma_obstacle(operand);
}

Bundle as_register_tile(const Factor& factor) {
  const auto* shared = std::get_if<AnySharedTile>(&factor);
  return shared != nullptr ? copy_to_registers(*shared) : std::get<Bundle>(factor);
}

/// A load that has no layout yet gets the coalesced one, since it only passes through.
Registers registers_to_restage(const Factor& factor) {
  const Node node = node_of(as_register_tile(factor));
  const TileLayout layout = layout_for(node->shape(), node->preference());
  return {.layout = layout, .values = node->in(layout)};
}

/// The word of an A operand that holds the `half`th 16 bytes of one step, from a thread's elements
/// of that step and row. Only 16-bit elements lie in a fragment as the instruction wants them;
/// others come from the quad's lanes.
AnyValue operand_word(const Bundle& own, int half) {
  const int bytes = size_of(own.type());
  const auto word = [&](int index) {
    const Bundle line =
        Bundle::generate(4 / bytes, [&](int i) { return own.at(index * 4 / bytes + i); });
    return Value<u32>{reinterpret(line.values, DType::u32).front()};
  };
  if (bytes == 2) {
    return word(half).any();
  }
  const Value<i32> lane = Scope::current().lane();
  const Value<i32> quad = lane & ~3;
  if (bytes == 1) {
    const Value<u32> held = word(half);
    const Value<i32> first = quad + lane % 2 * 2;
    const Value<u32> low = shuffle(held, first);
    const Value<u32> high = shuffle(held, first + 1);
    return permute_bytes(low, high, select(lane % 4 < 2, 0x5410U, 0x7632U)).any();
  }
  const Value<i32> owner = quad + 2 * half + lane % 4 / 2;
  const Value<u32> even = shuffle(word(0), owner);
  const Value<u32> odd = shuffle(word(1), owner);
  return select(lane % 2 == 0, even, odd).any();
}

/// A as a fragment, of which warps that lie side by side hold the same rows.
TileLayout left_layout(const WarpGrid& grid, int rows, int depth) {
  const TileLayout one_across = TileLayout::fragment(rows, depth, grid.down);
  Digits threads = thread_digits(one_across);
  threads.push_back({.extent = grid.across});
  return make_layout(rows, depth, threads, register_digits(one_across));
}

std::vector<AnyValue> left_words(const Product& product, const Bundle& tile) {
  const int depth = tile_columns(tile);
  const TileLayout layout =
      left_layout(product.grid, std::max(tile_rows(tile), 2), std::max(depth, 2));
  const Bundle values = convert(registers_in(tile, layout), product.types.a);
  const Bundle zero = Bundle::of(AnyValue::constant(product.types.a, 0));
  const int blocks = static_cast<int>(ceil_div(depth, 8));
  const auto element = [&](int band, int lower, int block, int odd) {
    const int left = depth - 8 * block - odd;
    if (left <= 0) {
      return zero.at(0);
    }
    const AnyValue& value = values.at((band * blocks + block) * 4 + lower * 2 + odd);
    if (left > 6) {
      return value;
    }
    return choose((Scope::current().lane() % 4 * 2 < left).bundle(), Bundle::of(value), zero).at(0);
  };

  std::vector<AnyValue> words;
  for (int band = 0; band < product.grid.bands; ++band) {
    for (int k = 0; k < product.steps; ++k) {
      for (int word = 0; word < 4; ++word) {
        const Bundle own = Bundle::generate(product.step() / 4, [&](int i) {
          return element(band, word % 2, k * product.step() / 8 + i / 2, i % 2);
        });
        words.push_back(operand_word(own, word / 2));
      }
    }
  }
  return words;
}

/// An MN x K operand on its way to scratch memory.
struct Restaged {
  Registers registers;
  TileFormat format;
  std::optional<AnySharedTile>* destination;
};

/// `part` rows of `rows` go to each warp. The operand keeps its contiguous axis if it may.
Restaged restaged(const Product& product, Registers registers, int rows, int part,
                  std::optional<AnySharedTile>& destination) {
  const DType type =
      registers.values.type() == DType::f32 ? product.types.b : registers.values.type();
  const bool takes_either = size_of(type) == 2 || product.instruction == Instruction::fma;
  const bool mn_major = takes_either && vector_length(registers.layout.transposed()) >
                                            vector_length(registers.layout);
  registers.values = convert(registers.values, type);
  return {.registers = std::move(registers),
          .format = {.type = type,
                     .rows = rows,
                     .columns = product.steps * product.step(),
                     .column_major = mn_major,
                     .swizzle_bytes = mn_major ? std::gcd(part * size_of(type), 128) : 0},
          .destination = &destination};
}

/// It makes no tile, since a later conversion of one would be recorded here, and use the scratch.
void write_to_scratch(const std::vector<Restaged>& operands, Instruction reader) {
  const auto room_for = [](const Restaged& operand) {
    return static_cast<int>(ceil_div(operand.format.bytes(), 1024)) * 1024;
  };
  const Address start = team_scratch((operands.size() > 1 ? room_for(operands.front()) : 0) +
                                     operands.back().format.bytes());
  sync_team();
  bool pads = false;
  for (int offset = 0; const Restaged& operand : operands) {
    const TileFormat& format = operand.format;
    const AnySharedTile& tile =
        operand.destination->emplace(AnySharedTile{.start = start.plus_bytes(offset),
                                                   .storage = format,
                                                   .outer = format.outer(),
                                                   .inner = format.inner()});
    offset += room_for(operand);
    if (const TileLayout& own = operand.registers.layout;
        own.rows != format.rows || own.columns != format.columns) {
      const TileLayout whole = TileLayout::blocked(format.outer(), format.inner(), own.warps(),
                                                   vector_bytes / size_of(format.type));
      const Bundle zero = Bundle::of(AnyValue::constant(format.type, 0));
      write_shared(format.column_major ? tile.transposed() : tile,
                   Registers{whole, zero.broadcast_to(whole.registers())});
      pads = true;
    }
  }
  if (pads) {
    sync_team();
  }
  for (const Restaged& operand : operands) {
    const TileLayout& own = operand.registers.layout;
    write_shared((*operand.destination)->part_of_rows(0, own.rows).part_of_columns(0, own.columns),
                 operand.registers);
  }
  if (reader == Instruction::wgmma) {
    proxy_fence();
  }
  sync_team();
}

/// The instruction that the types and the team allow, and the remark for `inspect`.
std::pair<Instruction, const char*> best_instruction(const WarpGrid& grid, DType type) {
  if (type == DType::f32) {
    return {Instruction::fma,
            "by FMA; not on tensor cores, which take f32 as tf32: cast<tf32>() the operands"};
  }
  if (!Scope::current().target().has(Feature::wgmma)) {
    return {Instruction::mma_sync, "by mma.sync"};
  }
  if (!team_has_wgmma()) {
    return {Instruction::mma_sync,
            "by mma.sync; not by wgmma, as the team is not whole warpgroups"};
  }
  if (grid.down % 4 != 0) {
    return {Instruction::mma_sync, "by mma.sync; not by wgmma, which takes 64 rows at a time"};
  }
  return {Instruction::wgmma, "by wgmma"};
}

}  // namespace

Product prepare_product(const WarpGrid& grid, const Factor& a, const Factor& b,
                        bool rounds_to_tf32) {
  const auto type_for = [&](const Factor& factor) {
    return rounds_to_tf32 && type_of(factor) == DType::f32 ? DType::tf32 : type_of(factor);
  };
  const auto [instruction, reason] = best_instruction(grid, type_for(b));
  Product product{.grid = grid,
                  .instruction = instruction,
                  .types = {.a = type_for(a), .b = type_for(b)},
                  .steps = static_cast<int>(ceil_div(rows_of(b) * size_of(type_of(b)), step_bytes)),
                  .description = reason};
  const bool by_fma = instruction == Instruction::fma;
  const int rows = grid.row_of(grid.bands);
  const int columns = grid.across * grid.columns;
  const int depth = product.steps * product.step();
  const auto own_columns = [&](const AnySharedTile& whole) {
    return whole.part_of_rows(grid.first_column(), grid.columns);
  };

  const auto* shared_b = std::get_if<AnySharedTile>(&b);
  const char* b_moves = shared_b != nullptr
                            ? load_obstacle(shared_b->transposed(), columns, depth, by_fma)
                            : "is in registers";
  if (b_moves == nullptr) {
    product.b.emplace(own_columns(shared_b->transposed()));
    const char* obstacle = descriptor_obstacle(*product.b);
    if (instruction == Instruction::wgmma && obstacle != nullptr) {
      product.instruction = Instruction::mma_sync;
      product.description = concat("by mma.sync; not by wgmma, as B ", obstacle);
    }
  }

  const auto* shared_a = std::get_if<AnySharedTile>(&a);
  const char* a_moves =
      shared_a != nullptr ? load_obstacle(*shared_a, rows, depth, by_fma) : "is in registers";
  if (a_moves == nullptr && product.instruction == Instruction::wgmma) {
    a_moves = descriptor_obstacle(*shared_a);
  }

  std::vector<Restaged> moved;
  if (a_moves == nullptr) {
    product.a.emplace(*shared_a);
  } else if (by_fma) {
    moved.push_back(restaged(product, registers_to_restage(a), rows, rows, product.a));
    product.description += concat("; A goes through scratch memory, as it ", a_moves);
  } else {
    product.a_words = left_words(product, as_register_tile(a));
    if (shared_a != nullptr) {
      product.description += concat("; A goes through registers, as it ", a_moves);
    }
  }
  std::optional<AnySharedTile> whole_b;
  if (b_moves != nullptr) {
    const Registers registers = registers_to_restage(b);
    moved.push_back(restaged(product, {registers.layout.transposed(), registers.values}, columns,
                             grid.columns, whole_b));
    product.description += concat("; B goes through scratch memory, as it ", b_moves);
  }
  if (!moved.empty()) {
    write_to_scratch(moved, product.instruction);
    product.uses_scratch = true;
  }
  if (whole_b) {
    product.b.emplace(own_columns(*whole_b));
  }
  return product;
}

}  // namespace cubist::detail
