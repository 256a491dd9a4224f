module;
#include <algorithm>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;
import :digits;
import :node;
import :state;
import :transfer;

namespace cubist {
namespace {

using detail::AnySharedTile;
using detail::AnyValue;
using detail::AnyVariable;
using detail::Bundle;

constexpr int step_bytes = 32;
constexpr int widest_wgmma = 256;

/// One product. `b` is held as N x K, like `a`.
struct Product {
  const AnyVariable* sum;  ///< this thread's registers
  TileLayout layout;
  const AnySharedTile* shared_a;  ///< null if A is in registers
  std::vector<AnyValue> a_words;  ///< four for each band of rows and step of K
  AnySharedTile b;
  ir::MmaTypes types;
  Value<bool> accumulate;

  [[nodiscard]] int bands() const { return layout.rows / (16 * layout.warps()); }
  [[nodiscard]] int step() const { return step_bytes / size_of(types.b); }
  [[nodiscard]] int steps() const { return b.columns() / step(); }
  [[nodiscard]] int first_word(int band, int k) const { return 4 * (band * steps() + k); }
  [[nodiscard]] int first_sum(int band, int column) const { return (band * b.rows() + column) / 2; }
  [[nodiscard]] int row_of(int band) const { return band * 16 * layout.warps(); }
};

bool uses_wgmma() {
  return Scope::current().target().has(Feature::wgmma) && current_team().warps % 4 == 0;
}

/// The word of an A operand that holds `row` and the `half`th 16 bytes of step `k`. Only 16-bit
/// elements lie in a register tile as the instruction wants them; others come from the quad's
/// lanes.
AnyValue operand_word(const detail::Registers& tile, int row, int k, int half) {
  const int bytes = size_of(tile.values.type());
  const int held = 4 / bytes * 2;  // of each thread's columns, in one step
  const auto word_from = [&](int column, int count) {
    const Bundle line = Bundle::generate(count, [&](int i) {
      const int own = k * held + column + i;
      return tile.values.at(row / 2 * tile.layout.columns / 2 + own / 2 * 4 + row % 2 * 2 +
                            own % 2);
    });
    return Value<u32>{detail::reinterpret(line.values, DType::u32).front()};
  };
  if (bytes == 2) {
    return word_from(2 * half, 2).any();
  }
  const Value<i32> lane = Scope::current().lane();
  const Value<i32> quad = lane & ~3;
  if (bytes == 1) {
    const Value<u32> own = word_from(4 * half, 4);
    const Value<i32> first = quad + lane % 2 * 2;
    const Value<u32> low = shuffle(own, first);
    const Value<u32> high = shuffle(own, first + 1);
    return permute_bytes(low, high, select(lane % 4 < 2, 0x5410U, 0x7632U)).any();
  }
  const Value<i32> owner = quad + 2 * half + lane % 4 / 2;
  const Value<u32> even = shuffle(word_from(0, 1), owner);
  const Value<u32> odd = shuffle(word_from(1, 1), owner);
  return select(lane % 2 == 0, even, odd).any();
}

std::vector<AnyValue> operand_words(const Bundle& operand) {
  const int warps = current_team().warps;
  const TileLayout layout =
      TileLayout::fragment(detail::tile_rows(operand), detail::tile_columns(operand), warps);
  const detail::Registers tile{layout, detail::registers_in(operand, layout)};
  const int steps = layout.columns * size_of(operand.type()) / step_bytes;
  std::vector<AnyValue> words;
  for (int band = 0; band < layout.rows / (16 * warps); ++band) {
    for (int k = 0; k < steps; ++k) {
      for (int word = 0; word < 4; ++word) {
        words.push_back(operand_word(tile, 2 * band + word % 2, k, word / 2));
      }
    }
  }
  return words;
}

Major major_of(const AnySharedTile& operand) {
  return operand.storage.column_major ? Major::mn : Major::k;
}

/// The descriptors of an MN x K operand's parts.
class Descriptors {
 public:
  explicit Descriptors(const AnySharedTile& operand)
      : operand_(operand), first_(matrix_descriptor(operand.start, strides_of(operand))) {}

  [[nodiscard]] MatrixDescriptor at(int mn, int k) const {
    const bool k_major = major_of(operand_) == Major::k;
    return first_.advanced(k_major ? operand_.plain_offset(mn, k) : operand_.plain_offset(k, mn));
  }

 private:
  static MatrixStrides strides_of(const AnySharedTile& operand) {
    const SwizzleWidth swizzle = operand.storage.swizzle();
    const int eight_rows = 8 * static_cast<int>(swizzle);
    const bool k_major = major_of(operand) == Major::k;
    const bool straddles = operand.inner_offset + operand.inner > operand.storage.slab_width();
    const int offset_bytes = operand.inner_offset * operand.element_bytes();
    if (k_major ? offset_bytes % step_bytes != 0 : offset_bytes != 0 && straddles) {
      refuse("this part of a shared tile starts ", offset_bytes, " bytes into a slab of ",
             static_cast<int>(swizzle), ", where wgmma cannot; give the tile a narrower swizzle");
    }
    if (swizzle == SwizzleWidth::none && !k_major) {
      return {
          .swizzle = swizzle, .leading_bytes = eight_rows, .stride_bytes = operand.slab_bytes()};
    }
    const bool crosses_slabs = swizzle == SwizzleWidth::none || !k_major;
    return {.swizzle = swizzle,
            .leading_bytes = crosses_slabs ? operand.slab_bytes() : 16,
            .stride_bytes = eight_rows};
  }

  AnySharedTile operand_;
  MatrixDescriptor first_;
};

/// The most of `columns` that one instruction takes.
int wgmma_width(DType type, int columns) {
  const bool in_steps_of_16 = !is_float(type) && columns > 32;
  return std::min(widest_wgmma, in_steps_of_16 ? columns / 16 * 16 : columns);
}

void multiply_by_wgmma(const Product& product) {
  const Team team = current_team();
  std::optional<Descriptors> a;
  std::optional<AnyVariable> a_registers;
  if (product.shared_a != nullptr) {
    const Value<i32> first_row = team.warps == 4 ? Value<i32>{0} : team.warp / 4 * 64;
    a.emplace(product.shared_a->part_of_rows(first_row, product.row_of(product.bands() - 1) + 64));
  } else {
    const Bundle words = Bundle::line(product.a_words);
    a_registers.emplace(words, "a_fragments").write(words);
  }
  const Descriptors b{product.b};

  wgmma_fence();
  for (int k = 0; k < product.steps(); ++k) {
    for (int band = 0; band < product.bands(); ++band) {
      for (int column = 0, width = 0; column < product.b.rows(); column += width) {
        width = wgmma_width(product.types.b, product.b.rows() - column);
        ir::Wgmma instruction{.types = product.types,
                              .n = width,
                              .accumulator = {.variable = product.sum->id(),
                                              .first = product.first_sum(band, column)},
                              .b_major = major_of(product.b)};
        std::optional<MatrixDescriptor> a_part;
        if (a) {
          instruction.a_major = major_of(*product.shared_a);
          a_part.emplace(a->at(product.row_of(band), k * product.step()));
        } else {
          instruction.a_registers = {.variable = a_registers->id(),
                                     .first = product.first_word(band, k)};
        }
        detail::wgmma(instruction, a_part, b.at(column, k * product.step()),
                      k == 0 ? product.accumulate : Value<bool>{true});
      }
    }
  }
  wgmma_commit();
}

void multiply_by_mma_sync(const Product& product) {
  const Value<i32> warp_row = current_team().warp * 16;
  const Bundle zero = Bundle::of(AnyValue::constant(product.sum->shape().type(), 0));
  Bundle sum = detail::choose(product.accumulate.bundle(), product.sum->read(), zero);
  for (int k = 0; k < product.steps(); ++k) {
    std::vector<std::vector<AnyValue>> a;
    for (int band = 0; band < product.bands(); ++band) {
      if (product.shared_a != nullptr) {
        a.push_back(
            load_fragment(*product.shared_a, warp_row, product.row_of(band), k * product.step(), 16)
                .values);
      } else {
        const auto first = product.a_words.begin() + product.first_word(band, k);
        a.emplace_back(first, first + 4);
      }
    }
    for (int column = 0; column < product.b.rows(); column += 16) {
      const int parts = product.b.rows() - column >= 16 ? 2 : 1;
      const Bundle b = load_right_fragments(product.b, column, k * product.step(), 8 * parts);
      for (int i = 0; i < product.bands() * parts; ++i) {
        const int part = i % parts;
        const auto place =
            std::span{sum.values}.subspan(product.first_sum(i / parts, column + 8 * part), 4);
        const std::vector<AnyValue> b_part{b.values[2 * part], b.values[2 * part + 1]};
        std::ranges::copy(detail::mma_sync(product.types, a[i / parts], b_part, place),
                          place.begin());
      }
    }
  }
  product.sum->write(sum);
}

void check_major(const AnySharedTile& operand, const char* name) {
  if (!operand.is_whole_matrices()) {
    refuse("tensor cores read a shared tile in whole groups of 8 rows and 16 bytes, and ", name,
           " is not; take a part that is, and give a staged position assume_multiple_of()");
  }
  if (major_of(operand) == Major::mn && operand.element_bytes() != 2) {
    refuse("tensor cores read ", name_of(operand.storage.type),
           " only along K, but K is not the contiguous axis of ", name,
           "; store it the other way round");
  }
}

}  // namespace

void detail::mma(const AnyVariable& accumulator, const LeftOperand& a, const AnySharedTile& b,
                 const MmaOptions& options) {
  const auto* shared_a = std::get_if<AnySharedTile>(&a);
  const auto* register_a = std::get_if<Bundle>(&a);
  const int a_rows = shared_a != nullptr ? shared_a->rows() : tile_rows(*register_a);
  const int depth = shared_a != nullptr ? shared_a->columns() : tile_columns(*register_a);
  const Bundle& sum = accumulator.shape();
  if (a_rows != tile_rows(sum) || b.columns() != tile_columns(sum) || depth != b.rows() ||
      a_rows == 1) {
    refuse("a product of ", a_rows, " x ", depth, " by ", b.rows(), " x ", b.columns(),
           " does not fit an accumulator of ", tile_rows(sum), " x ", tile_columns(sum),
           "; B is K x N, so one that is stored N x K needs transposed()");
  }
  if (depth * b.element_bytes() % step_bytes != 0) {
    refuse("tensor cores take K in steps of ", step_bytes / b.element_bytes(), ", so ", depth,
           " will not do");
  }
  const int warps = current_team().warps;
  const TileLayout layout = TileLayout::fragment(a_rows, b.columns(), warps);
  if (const int own = node_of(sum)->warps(); own != warps) {
    refuse("the accumulator is spread over ", own, " warps, but the team here has ", warps);
  }
  if (is_padded(layout) || tile_variable(accumulator).fix_layout(layout) != layout) {
    refuse("a product's accumulator has 16 rows for each of the team's ", warps, " warps");
  }
  current_role().multiplies = true;
  const DType a_type = shared_a != nullptr ? shared_a->storage.type : register_a->type();
  if (size_of(a_type) != b.element_bytes() || size_of(a_type) > 4) {
    refuse("tensor cores do not multiply ", name_of(a_type), " by ", name_of(b.storage.type));
  }
  if (shared_a != nullptr) {
    check_major(*shared_a, "A");
  }
  check_major(b.transposed(), "B");

  const Product product{
      .sum = &tile_variable(accumulator).registers(),
      .layout = layout,
      .shared_a = shared_a,
      .a_words = register_a != nullptr ? operand_words(*register_a) : std::vector<AnyValue>{},
      .b = b.transposed(),
      .types = {.a = a_type, .b = b.storage.type},
      .accumulate = options.accumulate};
  (uses_wgmma() ? multiply_by_wgmma : multiply_by_mma_sync)(product);
}

void mma_wait(int pending, Here here) {
  const CallSite site{here};
  if (uses_wgmma()) {
    wgmma_wait(pending);
  }
}

}  // namespace cubist
