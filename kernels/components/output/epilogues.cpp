module;
#include <array>
#include <functional>
#include <limits>
#include <numbers>
#include <span>
#include <vector>

module cubist.kernels.components;

const char* cubist::name_of(Activation activation) {
  constexpr std::array names{"linear", "relu", "gelu", "silu", "swiglu"};
  return names.at(static_cast<int>(activation));
}

cubist::RegisterTile<cubist::i32> cubist::detail::multiply_add_exactly(
    const RegisterTile<i32>& x, const Value<i32>& factor, const RegisterTile<i32>& addend) {
  const RegisterTile<i64> exact = cast<i64>(x) * cast<i64>(factor) + cast<i64>(addend);
  Value<bool> fits = true;
  for (const Value<i64>& element : exact.elements()) {
    fits = fits & (cast<i64>(cast<i32>(element)) == element);
  }
  Scope::current().assert_(
      fits, "an integer epilogue's result passes the range of i32; ask for a float result");
  return cast<i32>(exact);
}

namespace cubist::epilogues {
namespace {

using Tile = RegisterTile<f32>;

/// Keeps minus infinity from meeting a factor of 0, which would give NaN.
Tile finite_below(const Tile& x) {
  return max(x, std::numeric_limits<f32>::lowest());
}

Tile silu_of(const Tile& given) {
  const Tile x = finite_below(given);
  return x * fast::reciprocal(1 + fast::exp(-x));
}

}  // namespace

Epilogue<> gelu() {
  return Epilogue<>{[](const Tile& given) {
    const Tile x = finite_below(given);
    return x * fma(erf(x * (1 / std::numbers::sqrt2)), 0.5, 0.5);
  }};
}

Epilogue<> silu() {
  return Epilogue<>{silu_of};
}

Epilogue<> swiglu() {
  return Epilogue<>::gated([](const Tile& gate, const Tile& up) { return silu_of(gate) * up; });
}

}  // namespace cubist::epilogues
