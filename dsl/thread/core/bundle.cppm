// The untyped core under `Value`, `Line` and `RegisterTile`.
module;
#include <optional>
#include <span>
#include <string_view>
#include <vector>

export module cubist.thread:bundle;

import cubist.ir;
import :call_site;
import :size;

export namespace cubist {

/// An expansion is refused past these limits.
constexpr int max_operations = 1'000'000;
constexpr int max_nesting = 64;

}  // namespace cubist

export namespace cubist::detail {

/// One scalar of one thread.
struct AnyValue {
  enum class Kind : u8 { constant, from_plan, result };

  Kind kind = Kind::constant;
  DType type = DType::i32;
  u8 low_zeros = 0;  ///< an integer is known to be a multiple of two to this power
  u32 owner = 0;     ///< the serial number of the expansion or kernel that `payload` points into
  u64 payload = 0;   ///< the bits, the plan's expression or the kernel's value

  static AnyValue constant(DType type, u64 bits);
  static AnyValue integer(DType type, i64 value);  ///< refused unless `type` can hold it
  static AnyValue real(DType type, f64 number);    ///< refused if it overflows or vanishes
  static AnyValue of(DType type, const Size& size);

  [[nodiscard]] std::optional<u64> bits() const;
  [[nodiscard]] bool is_multiple_of(i64 power_of_two) const;
};

/// The scalars that one thread holds of a value (1 x 1), a line (1 x N) or a register tile.
struct Bundle {
  int rows = 1;
  int columns = 1;
  int warps = 0;  ///< that share a register tile; 0 for a value or a line
  std::vector<AnyValue> values;

  /// The type that C++ gives an integer, because a host operand of that type went into it. It is
  /// heeded only in a `Promoted`, and in an operand.
  std::optional<DType> promotion;
  std::vector<AnyValue> promoted;  ///< in that type; empty where converting `values` gives them

  static Bundle of(AnyValue value) { return {.values = {value}}; }
  static Bundle line(std::vector<AnyValue> values);

  [[nodiscard]] DType type() const { return values.front().type; }

  /// Values lie in the order of an MMA's accumulator. An axis of length 1 is broadcast.
  [[nodiscard]] const AnyValue& at(int row, int column) const;

  /// A bundle of this shape, with `make(row, column)` in each place.
  [[nodiscard]] Bundle generate(FunctionRef<AnyValue(int, int)> make) const;

  [[nodiscard]] Bundle broadcast_like(const Bundle& shape) const;
};

/// The shape that all of `operands` broadcast to, with no values.
Bundle common_shape(std::span<const Bundle* const> operands);

Bundle apply(ir::Opcode opcode, const Bundle& a);
Bundle apply(ir::Opcode opcode, const Bundle& a, const Bundle& b);
Bundle apply(ir::Opcode opcode, const Bundle& a, const Bundle& b, const Bundle& c);
Bundle apply(ir::MathFunction function, const Bundle& x, const Bundle* y = nullptr);
Bundle convert(const Bundle& source, DType type);

/// As `apply`, `choose` and `convert`, but in the type that an operand is promoted to.
Bundle apply_promoted(ir::Opcode opcode, const Bundle& a);
Bundle apply_promoted(ir::Opcode opcode, const Bundle& a, const Bundle& b);
Bundle choose_promoted(const Bundle& condition, const Bundle& if_true, const Bundle& if_false);
Bundle convert_promoted(const Bundle& source, DType type);

/// What `place` holds after `place op= operand`, where its own type is the staged one.
Bundle apply_compound(ir::Opcode opcode, const Bundle& place, const Bundle& operand);

/// `source` in the shape of `place`, promoted as `place` is.
Bundle promote_like(const Bundle& source, const Bundle& place);

Bundle without_promotion(Bundle bundle);

/// The same, with an assertion that nothing is lost.
Bundle narrow_checked(const Bundle& bundle);

Bundle divide_rounding_up(const Bundle& a, const Bundle& b);

inline Bundle choose(const Bundle& condition, const Bundle& if_true, const Bundle& if_false) {
  return apply(ir::Opcode::select, condition, if_true, if_false);
}

/// The same bits as elements of another size; the first element is the least significant.
std::vector<AnyValue> reinterpret(std::span<const AnyValue> source, DType type);

void set_name(const Bundle& bundle, std::string_view name);

/// Has the simulator check an integer here, at no cost on a GPU.
void promise(const AnyValue& value, ir::Promise promised);
void promise_multiple(const AnyValue& value, int factor);

/// A device variable with the shape of a bundle.
class AnyVariable {
 public:
  /// Declared `levels_up` staged blocks outside the current one, and not yet written.
  AnyVariable(const Bundle& shape, std::string_view name, int levels_up = 0);

  [[nodiscard]] Bundle read() const;
  void write(const Bundle& source) const;

  [[nodiscard]] const Bundle& shape() const { return shape_; }

  /// Refused where the variable is out of scope.
  [[nodiscard]] ir::VariableId id() const;

  /// Refused in a staged block that did not declare it.
  void check_exchange() const;

 private:
  Bundle shape_;
  ir::VariableId id_{};
  u32 kernel_ = 0;
};

}  // namespace cubist::detail
