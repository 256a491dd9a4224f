// Element-wise operations. Inputs broadcast to `out`, which may be one of them.
module;
#include <boost/hana/define_struct.hpp>
#include <compare>
#include <optional>
#include <vector>

export module cubist.kernels.memory:map;

import cubist.operation;
import :functions;
import :tiling;

export namespace cubist::library {

struct Map {
  static constexpr auto name = "map";
  static constexpr auto summary = "out = function(x0, x1, ...), element by element";

  template <class As>
  struct Operands {
    BOOST_HANA_DEFINE_STRUCT(Operands, (std::vector<op::Input<As>>, x), (op::Output<As>, out));
  };

  struct Settings {
    std::optional<Elementwise> function;

    static constexpr auto list = op::settings(op::opaque(&Settings::function));
  };

  struct Problem : Operands<op::Forms> {
    std::vector<int> sources;  ///< for each of the function's parameters, its place in `x`
    op::UserFunction<Elementwise> user;
    bool has_fixed_length = false;  ///< whether the last axis is the one that was given as the last

    friend std::strong_ordering operator<=>(const Problem&, const Problem&) = default;
    friend bool operator==(const Problem&, const Problem&) = default;
  };
  using Config = MemoryTiling;

  static Problem check(Operands<op::Views>& x, const Settings& settings);
  static Problem dynamic(Problem problem, op::Range range);
  static std::vector<Config> candidates(const Target& target, const Problem& problem);
  static void kernel(Scope& s, const Problem& problem, const Config& tiling,
                     const Operands<op::Staged>& x);
  static op::Reference reference(const Operands<op::Views>& x, const Settings& settings);
};

enum class Unary : u8 { convert, gelu };

struct UnaryProblem : UnaryOperands<op::Forms> {
  bool has_fixed_length = false;  ///< as in `Map::Problem`

  friend std::strong_ordering operator<=>(const UnaryProblem&, const UnaryProblem&) = default;
  friend bool operator==(const UnaryProblem&, const UnaryProblem&) = default;
};

/// A map by one of the library's own functions.
template <Unary Function>
struct UnaryMap {
  static constexpr bool is_gelu = Function == Unary::gelu;
  static constexpr auto name = is_gelu ? "gelu" : "convert";
  static constexpr auto summary = is_gelu ? "out = gelu(x)" : "out = x, in the type of out";

  template <class As>
  using Operands = UnaryOperands<As>;
  using Settings = op::NoSettings;
  using Sizes = MatrixSizes;
  using Problem = UnaryProblem;
  using Config = MemoryTiling;

  static Problem check(Operands<op::Views>& x, const Settings& settings);
  static Problem dynamic(Problem problem, op::Range range);
  static std::vector<Config> candidates(const Target& target, const Problem& problem);
  static void kernel(Scope& s, const Problem& problem, const Config& tiling,
                     const Operands<op::Staged>& x);
  static op::Reference reference(const Operands<op::Views>& x, const Settings& settings);
  static Operands<op::Views> example(const Sizes& sizes, const op::ExampleTypes& types,
                                     const Settings& settings);
};

using Convert = UnaryMap<Unary::convert>;
using Gelu = UnaryMap<Unary::gelu>;

}  // namespace cubist::library

export namespace cubist {

/// Applies `function` to each element of the inputs, which broadcast to the shape of `out`.
void map(const Device& device, const Elementwise& function, const std::vector<TensorView>& inputs,
         const TensorView& out, Stream stream = nullptr);

/// Copies `x` to the type and the layout of `out`.
void convert(const Device& device, const TensorView& x, const TensorView& out,
             Stream stream = nullptr);

/// Converts, and swaps the last two axes.
void transpose(const Device& device, const TensorView& x, const TensorView& out,
               Stream stream = nullptr);

/// The form with erf.
void gelu(const Device& device, const TensorView& x, const TensorView& out,
          Stream stream = nullptr);

MemoryJob map_job(const Elementwise& function, const std::vector<TensorView>& inputs,
                  const TensorView& out);
MemoryJob convert_job(const TensorView& x, const TensorView& out);
MemoryJob gelu_job(const TensorView& x, const TensorView& out);

}  // namespace cubist
