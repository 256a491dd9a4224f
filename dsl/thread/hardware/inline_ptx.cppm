module;
#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

export module cubist.thread:inline_ptx;

import cubist.ir;
import :bundle;
import :call_site;
import :value;

export namespace cubist {

namespace detail {

std::vector<AnyValue> inline_ptx(const ir::InlinePtx& instruction, std::span<const AnyValue> inputs,
                                 std::span<const DType> outputs);

/// A PTX result as a tuple: of nothing, of one scalar, or as given.
template <class Result>
struct PtxOutputs : std::type_identity<std::tuple<Result>> {};
template <>
struct PtxOutputs<void> : std::type_identity<std::tuple<>> {};
template <class... Results>
struct PtxOutputs<std::tuple<Results...>> : std::type_identity<std::tuple<Results...>> {};

}  // namespace detail

/// The way out, for an instruction that the DSL lacks:
///
///     const InlinePtx<u32(u32, u32)> distance{"sad.u32 %0, %1, %2, 0;",
///                                             [](u32 a, u32 b) { return a > b ? a - b : b - a; }};
///
/// %0, %1, ... name the outputs, then the inputs, each of 16 bits or more. Several outputs are a
/// `std::tuple`. The function is its meaning for one thread; without one, a simulation's verdict is
/// "incomplete".
template <class Signature>
class InlinePtx;

template <class Result, Scalar... Inputs>
class InlinePtx<Result(Inputs...)> {
  using Outputs = detail::PtxOutputs<Result>::type;

 public:
  explicit InlinePtx(std::string text)
      : instruction_{.text = std::move(text), .has_effects = std::is_void_v<Result>} {}

  template <class Meaning>
  InlinePtx(std::string text, Meaning meaning) : InlinePtx(std::move(text)) {
    const auto on_bits = [meaning](std::span<const u64> inputs, std::span<u64> outputs) {
      interpret(meaning, inputs, outputs, std::index_sequence_for<Inputs...>{});
    };
    instruction_.meaning = std::make_shared<const ir::PtxMeaning>(on_bits);
  }

  /// Keeps every use in place, even where its results are unused or its inputs repeat.
  [[nodiscard]] InlinePtx with_effects() const {
    InlinePtx copy = *this;
    copy.instruction_.has_effects = true;
    return copy;
  }

  auto operator()(const Value<Inputs>&... inputs, Here here = {}) const {
    const CallSite site{here};
    const std::array<detail::AnyValue, sizeof...(Inputs)> operands{inputs.any()...};
    const auto results = record(operands, std::make_index_sequence<std::tuple_size_v<Outputs>>{});
    if constexpr (Scalar<Result>) {
      return std::get<0>(results);
    } else if constexpr (!std::is_void_v<Result>) {
      return results;
    }
  }

 private:
  template <std::size_t... I>
  auto record(std::span<const detail::AnyValue> operands,
              std::index_sequence<I...> /*outputs*/) const {
    const std::array<DType, sizeof...(I)> types{dtype_of<std::tuple_element_t<I, Outputs>>...};
    [[maybe_unused]] const auto results = detail::inline_ptx(instruction_, operands, types);
    return std::make_tuple(Value<std::tuple_element_t<I, Outputs>>{results[I]}...);
  }

  template <class Meaning, std::size_t... I>
  static void interpret(const Meaning& meaning, [[maybe_unused]] std::span<const u64> inputs,
                        std::span<u64> outputs, std::index_sequence<I...> /*inputs*/) {
    if constexpr (std::is_void_v<Result>) {
      meaning(from_bits<Inputs>(inputs[I])...);
    } else {
      auto output = outputs.begin();
      const auto write_all = [&](auto... results) { ((*output++ = to_bits(results)), ...); };
      std::apply(write_all, Outputs{static_cast<Result>(meaning(from_bits<Inputs>(inputs[I])...))});
    }
  }

  ir::InlinePtx instruction_;
};

}  // namespace cubist
