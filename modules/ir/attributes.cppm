// What an operation carries besides its operands: all that is settled at expansion.
module;
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <variant>

export module cubist.ir:attributes;

import cubist.base;

export namespace cubist::ir {

// Indices into the tables of a `Kernel`.
enum class ValueId : u32 {};
enum class VariableId : u32 {};
enum class TableId : u32 {};
enum class SharedBufferId : u32 {};

enum class MathFunction : u8 {
  // Correctly rounded.
  sqrt,
  floor,
  ceil,
  trunc,
  round,  ///< ties to even
  // Within a few units in the last place, so devices may differ.
  rsqrt,
  exp,
  exp2,
  expm1,
  log,
  log2,
  log1p,
  sin,
  cos,
  tan,
  asin,
  acos,
  atan,
  sinh,
  cosh,
  tanh,
  asinh,
  acosh,
  atanh,
  erf,
  pow,
  atan2,
  hypot,
  // One approximate instruction each. All but tanh flush subnormals to zero.
  fast_exp2,
  fast_log2,
  fast_reciprocal,
  fast_rsqrt,
  fast_sin,
  fast_cos,
  fast_tanh,
};

/// `cluster` is the shared memory of any block of the cluster.
enum class Space : u8 { global, shared, cluster };

struct MemoryAccess {
  Space space = Space::shared;
  MemoryOrder order = MemoryOrder::weak;
  MemoryScope scope = MemoryScope::block;
  CacheHint cache = CacheHint::normal;
  bool read_only = false;  ///< nothing writes these global bytes while the kernel runs
};

/// On 32- and 64-bit integers; `add`, `min` and `max` also on f16, bf16, their pairs, f32 and f64.
struct Atomic {
  AtomicOp op = AtomicOp::add;
  MemoryAccess access;

  /// Whether one operation may update 2 or 4 elements.
  [[nodiscard]] bool takes_vectors(DType type, const Target& target) const {
    return target.compute_capability >= 90 && op == AtomicOp::add &&
           access.space == Space::global && access.order <= MemoryOrder::relaxed &&
           (type == DType::f32 || type == DType::f16x2 || type == DType::bf16x2);
  }
};

/// A lane that would read from outside the warp keeps its own value; `index` wraps.
enum class ShuffleMode : u8 { index, up, down, butterfly };

struct Unroll {
  int factor = 1;  ///< 1 keeps the loop as it is; 0 leaves the choice to the device compiler
};

struct AsyncCopy {
  int bytes = 16;  ///< 4, 8 or 16
};

struct GroupWait {
  int pending = 0;          ///< how many of the newest groups may stay in flight
  bool reads_only = false;  ///< bulk copies only: wait for their sources, not for their writes
};

/// The blocks of a multicast each load a share of one tile. This is how far each block's box lies
/// from that of the block before it.
struct Share {
  int axis = 0;  ///< of the tensor map
  int elements = 0;
  int shared_bytes = 0;
};

struct TensorCopy {
  int map = 0;  ///< an index into the launch's tensor maps
  bool multicast = false;
  CacheHint cache = CacheHint::normal;
  std::optional<AtomicOp> reduction;  ///< stores only
  std::optional<Share> share;         ///< a promise, which the simulator checks
};

struct MatrixMove {
  bool transposed = false;
};

/// Both f16, both bf16, both tf32, any two fp8 or any two 8-bit integers. Integers accumulate in
/// i32, wrapping, and floats in f32.
struct MmaTypes {
  DType a = DType::bf16;
  DType b = DType::bf16;
};

/// Consecutive elements of a variable.
struct Registers {
  VariableId variable{};
  int first = 0;
};

/// m64nNk, K of 32 bytes.
struct Wgmma {
  MmaTypes types;
  int n = 0;
  Registers accumulator;                 ///< n / 2 elements
  std::optional<Registers> a_registers;  ///< four u32
  Major a_major = Major::k;
  Major b_major = Major::k;
};

struct RegisterBudget {
  int count = 0;
  bool grows = false;
};

struct Text {
  std::string text;
};

/// What the code takes on trust about an integer, read as an i64.
struct Promise {
  i64 factor = 1;
  i64 lowest = std::numeric_limits<i64>::min();
  i64 highest = std::numeric_limits<i64>::max();
  std::string breach;  ///< what a report says; "{}" stands for the integer
  std::string remedy;

  /// The warps from `first_warp` on are teams of `team_warps`, unless that is 0. All threads of a
  /// team get here equally often, with the same integers.
  int first_warp = 0;
  int team_warps = 0;
};

/// Computes one thread's outputs from its inputs, both as zero-extended bits.
using PtxMeaning = std::function<void(std::span<const u64> inputs, std::span<u64> outputs)>;

struct InlinePtx {
  std::string text;  ///< %0, %1, ... name the outputs, then the inputs; all are 16 bits or wider
  bool has_effects = true;
  std::shared_ptr<const PtxMeaning> meaning;  ///< without one, a simulation is incomplete
};

using Attributes =
    std::variant<std::monostate, MathFunction, VariableId, TableId, SharedBufferId, MemoryAccess,
                 Atomic, ShuffleMode, Unroll, AsyncCopy, GroupWait, TensorCopy, MatrixMove,
                 MmaTypes, Wgmma, RegisterBudget, Text, Promise, InlinePtx>;

// Instantiates the variant beside its name: otherwise GCC 15's importers find it incomplete.
static_assert(std::is_move_constructible_v<Attributes>);

}  // namespace cubist::ir
