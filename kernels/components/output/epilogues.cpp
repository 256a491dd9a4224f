module;
#include <array>
#include <functional>
#include <numbers>
#include <span>
#include <vector>

module cubist.kernels.components;

const char* cubist::name_of(Activation activation) {
  constexpr std::array names{"linear", "relu", "gelu", "silu", "swiglu"};
  return names.at(static_cast<int>(activation));
}

namespace cubist::epilogues {
namespace {

using Tile = RegisterTile<f32>;

Tile silu_of(const Tile& x) {
  return x * fast::reciprocal(1 + fast::exp(-x));
}

}  // namespace

Epilogue<> gelu() {
  return Epilogue<>{
      [](const Tile& x) { return x * fma(erf(x * (1 / std::numbers::sqrt2)), 0.5, 0.5); }};
}

Epilogue<> silu() {
  return Epilogue<>{silu_of};
}

Epilogue<> swiglu() {
  return Epilogue<>::gated([](const Tile& gate, const Tile& up) { return silu_of(gate) * up; });
}

}  // namespace cubist::epilogues
