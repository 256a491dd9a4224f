// The untyped core under `Value`, `Line` and `RegisterTile`.
module;
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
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

class AnyTile;

/// The scalars that one thread holds of a value or a line; or a register tile.
struct Bundle {
  std::vector<AnyValue> values;  ///< none for a tile
  std::shared_ptr<const AnyTile> tile;

  /// The type that C++ gives an integer, because a host operand of that type went into it. It is
  /// heeded only in a `Promoted`, and in an operand.
  std::optional<DType> promotion;
  std::shared_ptr<const Bundle> promoted;  ///< in that type; null where a conversion gives it

  static Bundle of(AnyValue value) { return {.values = {value}}; }
  static Bundle line(std::vector<AnyValue> values);
  static Bundle generate(int count, FunctionRef<AnyValue(int)> make);

  [[nodiscard]] DType type() const;
  [[nodiscard]] int size() const { return static_cast<int>(values.size()); }

  /// A single value stands in every place.
  [[nodiscard]] const AnyValue& at(int place) const { return values[size() == 1 ? 0 : place]; }

  [[nodiscard]] Bundle broadcast_to(int count) const;
  [[nodiscard]] Bundle broadcast_like(const Bundle& shape) const;
};

using Bundles = std::span<const Bundle* const>;

/// A function of lines of one length, or single values, that works place by place.
using LineFunction = std::function<Bundle(Bundles)>;

class AnyVariable;

/// The variable behind a `Var` of a register tile.
class AnyTileVariable {
 public:
  virtual ~AnyTileVariable() = default;
  virtual Bundle read() = 0;
  virtual void write(const Bundle& source) = 0;
  virtual const AnyVariable& registers() = 0;
};

/// A register tile, as operators and variables see it. Only the tile level knows its layout.
class AnyTile {
 public:
  virtual ~AnyTile() = default;
  [[nodiscard]] virtual DType element_type() const = 0;

  /// This tile is among `operands`.
  [[nodiscard]] virtual Bundle apply(Bundles operands, DType result,
                                     LineFunction function) const = 0;
  [[nodiscard]] virtual Bundle fit(const Bundle& source) const = 0;
  [[nodiscard]] virtual std::shared_ptr<AnyTileVariable> declare(std::string_view name,
                                                                 int levels_up) const = 0;
  virtual void set_name(std::string_view name) const = 0;
};

/// `function` of `operands`, which may be register tiles. It gives elements of type `result`.
Bundle elementwise(Bundles operands, DType result, const LineFunction& function);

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
Bundle reinterpret(const Bundle& source, DType type);

void set_name(const Bundle& bundle, std::string_view name);

/// Has the simulator check an integer here, at no cost on a GPU.
void promise(const AnyValue& value, ir::Promise promised);
void promise_multiple(const AnyValue& value, int factor);

/// A device variable with the shape of a bundle.
class AnyVariable {
 public:
  /// Declared `levels_up` staged blocks outside the current one, and not yet written.
  AnyVariable(const Bundle& shape, std::string_view name, int levels_up = 0,
              std::string description = {});

  [[nodiscard]] Bundle read() const;
  void write(const Bundle& source) const;

  [[nodiscard]] const Bundle& shape() const { return shape_; }
  [[nodiscard]] const std::shared_ptr<AnyTileVariable>& tile() const { return tile_; }

  /// Refused where the variable is out of scope.
  [[nodiscard]] ir::VariableId id() const;

  /// Refused in a staged block that did not declare it.
  void check_exchange() const;

 private:
  Bundle shape_;
  std::shared_ptr<AnyTileVariable> tile_;
  ir::VariableId id_{};
  u32 kernel_ = 0;
};

}  // namespace cubist::detail
