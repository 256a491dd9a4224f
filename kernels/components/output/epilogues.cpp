module;
#include <array>
#include <functional>
#include <limits>
#include <span>
#include <vector>

module cubist.kernels.components;

import cubist.kernels.gelu;

const char* cubist::name_of(Activation activation) {
  constexpr std::array names{"linear", "relu", "gelu", "silu", "swiglu"};
  return names.at(static_cast<int>(activation));
}

cubist::RegisterTile<cubist::i32> cubist::detail::multiply_add_exactly(
    const RegisterTile<i32>& x, const Value<i32>& factor, const RegisterTile<i32>& addend) {
  // Only the extremes are multiplied in 64 bits, which would not fit in registers for all.
  Value<i32> least = 0;
  Value<i32> greatest = 0;
  for (const Value<i32>& element : x.elements(x.layout())) {
    least = min(least, element);
    greatest = max(greatest, element);
  }
  const auto product_fits = [&](const Value<i32>& element) {
    return cast<i64>(element * factor) == cast<i64>(element) * cast<i64>(factor);
  };

  // A sum has wrapped if its sign differs from those of both its terms.
  const RegisterTile<i32> product = x * factor;
  RegisterTile<i32> sum = product + addend;
  Value<i32> signs = 0;
  for (const Value<i32>& element : ((sum ^ product) & (sum ^ addend)).elements(sum.layout())) {
    signs = signs | element;
  }
  Scope::current().assert_(
      product_fits(least) & product_fits(greatest) & (signs >= 0),
      "an integer epilogue's result passes the range of i32; ask for a float result");
  return sum;
}

namespace cubist::epilogues {
namespace {

using Tile = RegisterTile<f32>;

Tile silu_of(const Tile& given) {
  // Minus infinity would meet a factor of 0, and give NaN.
  const Tile x = max(given, std::numeric_limits<f32>::lowest());
  return x * fast::reciprocal(1 + fast::exp(-x));
}

}  // namespace

Epilogue<> gelu() {
  return Epilogue<>{detail::erf_gelu<f32, Tile>};
}

Epilogue<> silu() {
  return Epilogue<>{silu_of};
}

Epilogue<> swiglu() {
  return Epilogue<>::gated([](const Tile& gate, const Tile& up) { return silu_of(gate) * up; });
}

}  // namespace cubist::epilogues
