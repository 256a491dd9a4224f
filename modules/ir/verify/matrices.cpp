// The rules for tensor cores.
module;
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.ir;

import :rules;

namespace cubist::ir {
namespace {

bool is_fp8(DType type) {
  return type == DType::e4m3 || type == DType::e5m2;
}

bool is_byte(DType type) {
  return type == DType::i8 || type == DType::u8;
}

DType accumulator_of(MmaTypes types) {
  return is_byte(types.a) ? DType::i32 : DType::f32;
}

Fault mma_types(MmaTypes types) {
  const bool wide = types.a == DType::f16 || types.a == DType::bf16 || types.a == DType::tf32;
  if ((wide && types.a == types.b) || (is_fp8(types.a) && is_fp8(types.b)) ||
      (is_byte(types.a) && is_byte(types.b))) {
    return {};
  }
  return fault("tensor cores cannot multiply ", name_of(types.a), " by ", name_of(types.b),
               ": both must be f16, bf16, tf32, fp8 or 8-bit integers");
}

Fault wgmma_shape(const Wgmma& mma) {
  if (mma.n < 8 || mma.n > 256 || mma.n % 8 != 0) {
    return fault("wgmma's N must be a multiple of 8 from 8 to 256, not ", mma.n);
  }
  if (is_byte(mma.types.a) && mma.n > 32 && mma.n % 16 != 0) {
    return fault("on integers, wgmma's N above 32 must be a multiple of 16, not ", mma.n);
  }
  if (size_of(mma.types.a) != 2 && (mma.a_major == Major::mn || mma.b_major == Major::mn)) {
    return fault("wgmma reads ", name_of(mma.types.a),
                 " only K-major; f16 and bf16 alone can be MN-major");
  }
  return mma.a_registers && mma.a_major == Major::mn
             ? fault("wgmma cannot transpose an A that is in registers")
             : Fault();
}

}  // namespace

Fault Rules::matrix_move(const MatrixMove& /*move*/) const {
  return moved() == 3 || moved() > 4 ? fault(name_, " moves 1, 2 or 4 matrices, not ", moved())
                                     : Fault();
}

Fault Rules::mma_sync(const MmaTypes& types) const {
  if (auto found = mma_types(types)) {
    return found;
  }
  if (auto found = has_type(result(), accumulator_of(types), "this MMA's accumulator")) {
    return found;
  }
  return is_fp8(types.a) ? needs(Feature::fp8_mma, "an MMA on fp8") : Fault();
}

Fault Rules::registers(Registers range, int count, DType type, std::string_view what) const {
  if (index(range.variable) >= kernel_.variables.size()) {
    return fault(what, " is no variable of this kernel");
  }
  const Variable& array = kernel_[range.variable];
  if (range.first < 0 || range.first > array.length - count) {
    return fault(what, " takes ", count, " elements of '", array.name, "' from ", range.first,
                 ", but its length is ", array.length);
  }
  return has_type(array.type, type, what);
}

Fault Rules::wgmma(const Wgmma& mma) const {
  if (auto found = mma_types(mma.types)) {
    return found;
  }
  if (auto found = wgmma_shape(mma)) {
    return found;
  }
  if (operation_.operands.size() != (mma.a_registers ? 2 : 3)) {
    return fault("wgmma takes a descriptor for B, and one for A unless A is in registers");
  }
  if (auto found = registers(mma.accumulator, mma.n / 2, accumulator_of(mma.types),
                             "this wgmma's accumulator")) {
    return found;
  }
  return mma.a_registers ? registers(*mma.a_registers, 4, DType::u32, "this wgmma's A") : Fault();
}

}  // namespace cubist::ir
