// A product by warpgroups, which read shared operands through descriptors.
module;
#include <algorithm>
#include <optional>
#include <string>
#include <vector>

module cubist.tile;

import cubist.ir;
import :product;

namespace cubist::detail {
namespace {

constexpr int widest_wgmma = 256;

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

}  // namespace

const char* wgmma_obstacle(const AnySharedTile& operand) {
  if (operand.storage.padded) {
    return "has padded rows";
  }
  const bool straddles = operand.inner_offset + operand.inner > operand.storage.slab_width();
  const int offset_bytes = operand.inner_offset * operand.element_bytes();
  const bool is_askew = major_of(operand) == Major::k ? offset_bytes % step_bytes != 0
                                                      : offset_bytes != 0 && straddles;
  return operand.is_shifted() || is_askew
             ? "is not known to start at a multiple of 8 rows and of its swizzle's width"
             : nullptr;
}

void multiply_by_wgmma(const Product& product, const AnyVariable& sum,
                       const Value<bool>& accumulate) {
  const WarpGrid& grid = product.grid;
  std::optional<Descriptors> a;
  std::optional<AnyVariable> a_registers;
  if (product.a) {
    const Value<i32> first_row = grid.down == 4 ? Value<i32>{0} : grid.warp_down() / 4 * 64;
    a.emplace(product.a->part_of_rows(first_row, grid.row_of(grid.bands - 1) + 64));
  } else {
    const Bundle words = Bundle::line(product.a_words);
    a_registers.emplace(words, "a_fragments").write(words);
  }
  const Descriptors b{*product.b};

  wgmma_fence();
  for (int k = 0; k < product.steps; ++k) {
    for (int band = 0; band < grid.bands; ++band) {
      for (int column = 0, width = 0; column < grid.columns; column += width) {
        width = wgmma_width(product.types.b, grid.columns - column);
        ir::Wgmma instruction{
            .types = product.types,
            .n = width,
            .accumulator = {.variable = sum.id(), .first = grid.first_sum(band, column)},
            .b_major = major_of(*product.b)};
        std::optional<MatrixDescriptor> a_part;
        if (a) {
          instruction.a_major = major_of(*product.a);
          a_part.emplace(a->at(grid.row_of(band), k * product.step()));
        } else {
          instruction.a_registers = {.variable = a_registers->id(),
                                     .first = product.first_word(band, k)};
        }
        wgmma(instruction, a_part, b.at(column, k * product.step()),
              k == 0 ? accumulate : Value<bool>{true});
      }
    }
  }
  wgmma_commit();
}

}  // namespace cubist::detail
