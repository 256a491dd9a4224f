// The recorder behind every staged operation. Operators have no `Scope` parameter, so each thread
// has one current expansion.
module;
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

module cubist.thread:expansion;

import cubist.ir;
import :bundle;
import :call_site;
import :hooks;
import :size;

namespace cubist::detail {

/// Serial numbers only grow, so they also tell which of two things began first.
u32 next_serial();
u32 latest_serial();

/// mbarriers that thread 0 initialises when the kernel starts.
struct BarrierSetup {
  AnyValue first;
  int count = 0;
  int arrivals = 0;
  ir::LocationId location{};
};

class Expansion;

class KernelRecorder {
 public:
  KernelRecorder(Expansion& expansion, std::string name);

  /// Checks an operation and appends it to the current block.
  std::vector<AnyValue> record(ir::Opcode opcode, std::span<const AnyValue> operands,
                               std::span<const DType> result_types, ir::Attributes attributes,
                               int levels_up = 0);

  /// Starts an operation that has regions, and its first region. Returns a loop's counter.
  std::optional<AnyValue> open(ir::Opcode opcode, std::span<const AnyValue> operands,
                               ir::Attributes attributes = {});
  void open_else();
  void close();

  /// Marks the current block as the body of a loop that the host unrolls, or ends that.
  void count_unrolled_loop(int change) { blocks_.back().unrolled_loops += change; }
  void forbid_jumps(const char* reason) { blocks_.back().no_jumps = reason; }
  void check_inside_loop(const char* statement) const;

  /// Marks the start or the end of a `switch_` in the current block.
  void count_switch(int change) { blocks_.back().switches += change; }
  void check_outside_switch() const;

  /// Counts the handles that an open block has made, to find those that outlive it.
  void count_handle(u32 block_serial, ir::LocationId location, int change);
  void let_handles_out() { blocks_.back().lets_handles_out = true; }

  /// Records `body` at the kernel's start, where all threads are together. It must use no value
  /// that was made elsewhere.
  void at_entry(FunctionRef<void()> body);

  Mark mark();
  void check_mark(const Mark& mark, bool is_variable) const;
  void record_at(const Mark& mark, FunctionRef<void()> body);

  ir::VariableId declare(ir::Variable variable, int levels_up = 0);
  void check_visible(ir::VariableId variable, u32 kernel_serial) const;
  [[nodiscard]] bool is_declared_here(ir::VariableId variable) const {
    return variable_origins_[ir::index(variable)].block_serial == block_serial();
  }
  int tensor_map_index(const ir::TensorMapRecipe& recipe);

  [[nodiscard]] u32 serial() const { return serial_; }
  [[nodiscard]] u32 block_serial() const { return blocks_.back().serial; }
  [[nodiscard]] ir::LocationId block_location() const { return blocks_.back().owner.location; }
  [[nodiscard]] int depth() const { return static_cast<int>(blocks_.size()) - 1; }
  [[nodiscard]] bool is_inside_loop() const;
  [[nodiscard]] ir::Region& block_operations() { return blocks_.back().operations; }

  /// All that the current block holds, once nothing more will be recorded at its marks.
  [[nodiscard]] ir::Region& finished_operations() {
    return blocks_.back().operations = blocks_.back().take_operations();
  }

  [[nodiscard]] int count_in_block(ir::Opcode opcode) const;
  [[nodiscard]] bool has_open_block(u32 serial) const;
  [[nodiscard]] AnyValue loop_counter() const;  ///< of the innermost range; 0 outside any
  [[nodiscard]] bool is_blank() const { return grid.empty() && blocks_.front().operations.empty(); }

  /// `result`, a division by `divisor`; but 0 at a launch where that is 0 and no thread gets here.
  [[nodiscard]] Size guard_division(const Size& result, const Size& divisor) const;

  /// Joins the entry code and the body. Refused if a block is still open.
  void seal();
  void check_blocks_closed(int expected_depth) const;

  ir::Kernel kernel;
  ir::Launch launch;
  std::vector<Size> grid;  ///< blocks along each axis; the first varies fastest
  ir::LocationId grid_location{};
  std::vector<BarrierSetup> barriers;
  std::vector<std::function<void()>> exit_hooks;
  std::vector<std::function<void()>> passes;
  std::optional<AnyValue> warp_index;
  int named_barriers = 1;  ///< barrier 0 is the whole block's
  bool cluster_size_used = false;
  bool blocks_per_sm_given = false;
  ir::LocationId last_shared_buffer{};
  std::function<void(const ir::Operation&)> observer;
  std::shared_ptr<void> tile_state;

 private:
  /// What was recorded at a mark, which goes before the block's operation at `position`.
  struct Insertion {
    std::size_t position = 0;
    ir::Region operations;
  };

  struct Block {
    u32 serial = 0;
    ir::Operation owner;
    ir::Region operations;
    int unrolled_loops = 0;
    const char* no_jumps = nullptr;  ///< why this loop's body must run to its end
    int switches = 0;
    std::map<ir::LocationId, int> live_handles;
    bool lets_handles_out = false;
    std::vector<Insertion> insertions;

    ir::Region take_operations();
  };

  struct Origin {
    u32 block_serial = 0;
    std::size_t depth = 0;
    ir::LocationId location{};
  };

  ir::Operation start(ir::Opcode opcode, std::span<const AnyValue> operands,
                      ir::Attributes attributes);
  void check(const ir::Operation& operation) const;
  void note_escaped_handles();
  ir::ValueId resolve(const AnyValue& value);
  ir::ValueId parameter(const AnyValue& value);
  AnyValue add_result(ir::Operation& operation, DType type);
  [[nodiscard]] Origin origin_here(int levels_up = 0) const;
  [[nodiscard]] bool is_open(const Origin& origin) const;
  void check_kernel(u32 kernel_serial, bool is_variable) const;
  void check_open(const Origin& origin, bool is_variable) const;

  Expansion* expansion_;
  u32 serial_;
  std::vector<Block> blocks_;
  ir::Region entry_;
  std::vector<Origin> value_origins_;
  std::vector<Origin> variable_origins_;
  std::map<std::pair<DType, u64>, ir::ValueId> constants_;
  std::map<std::pair<DType, u64>, ir::ValueId> parameters_;
  std::string escape_;  ///< waits for the kernel's end, since a use of the handle can say more
};

class Expansion {
 public:
  /// Is the current expansion of this thread for as long as it lives.
  Expansion(std::string name, const Target& target);
  Expansion(const Expansion&) = delete;
  Expansion& operator=(const Expansion&) = delete;
  ~Expansion();

  static Expansion& current();
  static Expansion* current_or_null();

  [[nodiscard]] u32 serial() const { return serial_; }
  KernelRecorder& kernel() { return *kernel_; }

  /// Completes the current kernel, unless it is blank, and starts another.
  void next_kernel(std::string name);

  ir::ExpressionId intern(const ir::Expression& expression);
  void add_check(ir::Check check);
  void count_operation();

  /// Gives the offset of the new part.
  Size reserve_workspace(const Size& bytes);

  /// The current call site, or else the last one.
  [[nodiscard]] ir::LocationId location() const;
  void enter(Here here);

  ir::Program program;
  ir::LocationId call_site = ir::LocationId::unknown;
  std::vector<const char*> functions;  ///< of each known location, as the compiler spells it
  std::string pending_error;           ///< found by a destructor, which cannot throw
  bool inside_dsl = false;             ///< whether the innermost `CallSite` is the DSL's own

 private:
  using ExpressionKey = std::tuple<ir::ExpressionKind, i64, int, int, u32, u32>;

  Expansion* outer_;
  u32 serial_;
  std::unique_ptr<KernelRecorder> kernel_;
  ir::LocationId last_site_ = ir::LocationId::unknown;
  int operations_ = 0;
  std::optional<Size> workspace_bytes_;
  std::map<ExpressionKey, ir::ExpressionId> expressions_;
  std::set<ir::ExpressionId> checked_;
  std::map<std::tuple<const char*, u32, ir::LocationId>, ir::LocationId> locations_;
};

/// Adds the entry and exit code, and lays out shared memory.
void complete_kernel(Expansion& expansion);

inline constexpr const char* divided_by_zero =
    "a size is divided by zero; test the divisor first, or divide by max(divisor, 1)";

/// Refuses a division by a static 0 that every launch of the current kernel would need.
void check_static_divisions(Expansion& expansion);

/// The name of the function that was expanded, which has so many parameters after its `Scope`.
std::string default_kernel_name(const Expansion& expansion, int parameters, Here expanded_at);
std::string default_argument_name(const ir::Argument& argument, int position);

/// Empty for a variable that its author named.
std::string describe_variable(const Bundle& shape, std::string_view name);

inline KernelRecorder& recorder() {
  return Expansion::current().kernel();
}

/// Records an operation with no result.
void record(ir::Opcode opcode, std::initializer_list<AnyValue> operands = {},
            ir::Attributes attributes = {});

/// Records an operation with one result. Arithmetic on constants is folded instead.
AnyValue compute(ir::Opcode opcode, DType type, std::span<const AnyValue> operands,
                 ir::Attributes attributes = {});
AnyValue compute(ir::Opcode opcode, DType type, std::initializer_list<AnyValue> operands = {},
                 ir::Attributes attributes = {});

AnyValue convert(const AnyValue& value, DType type);

/// The lowest and the highest integer of a type that an i64 can hold.
std::pair<i64, i64> range_of(DType type);

}  // namespace cubist::detail
