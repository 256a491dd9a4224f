// The host's side of a program, held as data so that it can be interpreted or printed as C.
module;
#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

export module cubist.ir:plan;

import cubist.base;
import :location;

export namespace cubist::ir {

constexpr int max_rank = 8;
constexpr int max_tensor_map_rank = 5;
constexpr int workspace_alignment = 256;

/// An index into `Plan::expressions`.
enum class ExpressionId : u32 {};

enum class ExpressionKind : u8 {
  constant,
  address,    ///< of a tensor argument
  extent,     ///< of a tensor argument's axis
  stride,     ///< in elements; as given, even where an extent of 1 or 0 makes it meaningless
  scalar,     ///< an integer argument's value, or a float argument's bits
  sm_count,   ///< of the device
  workspace,  ///< the workspace's address
  resident_clusters,  ///< on the device, of the kernel whose index is `argument`
  // On two operands, in i64; comparisons give 0 or 1. An overflow or a division by zero gives no
  // value, and a launch that needs one is refused. But 0 times anything is 0, and the `max` of a
  // true condition and any other is true, so `select`, `&` and `|` guard their operands.
  add,
  subtract,
  multiply,
  divide,
  remainder,
  min,
  max,
  equal,
  less_equal,
};

/// A 64-bit integer known at launch. Operands come before their users.
struct Expression {
  ExpressionKind kind = ExpressionKind::constant;
  LocationId location = LocationId::unknown;  ///< of arithmetic that can fail
  i64 constant = 0;
  int argument = 0;
  int axis = 0;
  std::array<ExpressionId, 2> operands{};

  [[nodiscard]] bool is_binary() const { return kind >= ExpressionKind::add; }
  friend bool operator==(const Expression&, const Expression&) = default;
};

/// An argument of the program.
///
/// The aliasing rule: no element of a tensor that is written may be an element of another
/// argument. The exception is the argument that `in_place_with` names, if it is the very same view.
struct Argument {
  std::string name;
  DType type = DType::f32;
  bool is_tensor = true;
  int rank = 0;
  Access access = Access::in;
  std::optional<int> in_place_with;
};

/// Something that the kernels assume. The launch is refused if `condition` is 0.
struct Check {
  ExpressionId condition{};
  std::string message;  ///< "{}" stands for each of `values`
  std::vector<ExpressionId> values;
};

/// The window of an im2col tensor map, over its spatial axes, innermost first.
struct Im2col {
  std::vector<int> lower_corner;
  std::vector<int> upper_corner;
  int channels = 0;
  int pixels = 0;

  friend bool operator==(const Im2col&, const Im2col&) = default;
};

/// How to encode a tensor map. Axes go innermost first. The map of an empty tensor is left zeroed,
/// and must not be copied through.
struct TensorMapRecipe {
  std::string name;
  DType type = DType::bf16;
  ExpressionId address{};
  std::vector<ExpressionId> extents;
  std::vector<ExpressionId> byte_strides;  ///< of every axis but the innermost
  std::vector<int> box;                    ///< empty for im2col
  std::vector<int> element_strides;        ///< one for each axis
  SwizzleWidth swizzle = SwizzleWidth::none;
  int l2_promotion_bytes = 128;  ///< 0, 64, 128 or 256
  bool fills_nan = false;        ///< out of range, instead of zero
  std::optional<Im2col> im2col;

  friend bool operator==(const TensorMapRecipe&, const TensorMapRecipe&) = default;
};

/// A part of the workspace, which lives from a program's first kernel to its last.
struct Scratch {
  std::string name;
  DType type = DType::u8;
  ExpressionId offset{};  ///< in bytes; neither it nor `bytes` depends on an address
  ExpressionId bytes{};
  bool zeroed = false;  ///< before the first kernel
};

/// How to launch the kernel of the same index. A launch of no blocks is skipped.
struct Launch {
  ExpressionId blocks{};
  std::vector<ExpressionId> parameters;  ///< each cut to the size of its kernel parameter
  std::vector<TensorMapRecipe> tensor_maps;
  bool dependent = false;  ///< may start before the stream's previous kernel ends
};

struct Plan {
  std::vector<Argument> arguments;
  std::vector<Expression> expressions;
  std::vector<Check> checks;
  std::vector<Scratch> scratch;
  std::vector<Launch> launches;

  /// "file.cpp:12" for each expression's location. Only refusals read it: it is never printed.
  std::map<LocationId, std::string> lines;

  const Expression& operator[](ExpressionId id) const { return expressions[static_cast<u32>(id)]; }
};

/// The value of a binary expression, as the kernels' i64 arithmetic gives it.
i64 evaluate(ExpressionKind kind, i64 left, i64 right);

/// For each expression, whether it is a comparison or is built from some by `!`, `&` and `|`.
std::vector<bool> find_conditions(const Plan& plan);

/// An expression as its author may have written it, for messages: "x.extent(0) / (n - 1)".
std::string formula_of(const Plan& plan, ExpressionId id);

/// The expressions that a launch reads unless its grid is empty.
std::vector<ExpressionId> inputs_of(const Launch& launch);

}  // namespace cubist::ir
