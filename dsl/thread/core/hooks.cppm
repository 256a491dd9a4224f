// What the tile level needs to know of the kernel being recorded, and to add to it.
module;
#include <functional>
#include <memory>
#include <string>

export module cubist.thread:hooks;

import cubist.ir;
import :call_site;

export namespace cubist::detail {

/// Shows `observer` each operation of this kernel that is recorded from here on.
void observe(std::function<void(const ir::Operation&)> observer);

/// Has the simulator check that `warps` warps all get here, in the same trips of a loop. They are
/// one of the groups of that size which follow each other from `first_warp`.
void promise_together(int first_warp, int warps);

/// Records `body` at the kernel's start. It must use no staged value that was made elsewhere.
void at_entry(FunctionRef<void()> body);

/// A place in the kernel, to which operations can be added while its staged block is open.
struct Mark {
  u32 kernel = 0;
  u32 block = 0;
  int depth = 0;
  int insertion = 0;
  u32 location = 0;

  static Mark here();

  /// Refuses the use of a value, or a variable, that was made at the mark and is out of scope.
  void check_is_open(bool is_variable = false) const;

  /// `body` must use no staged value that was made after the mark, and must make no mark.
  void record(FunctionRef<void()> body) const;
};

enum class SideEffects : u8 {
  none,
  reads,   ///< it loads, or may trap
  writes,  ///< to memory, to a variable from outside, or by printing
};

/// Expands `body` where no thread runs it.
SideEffects side_effects_of(FunctionRef<void()> body);

bool is_inside_loop();
bool block_size_is_set();

/// Marks the kernel as one that is bound by memory, unless its author caps its registers.
void seek_occupancy();

/// Makes the newest shared buffer of this name at least this large.
void grow_shared(const std::string& buffer, int bytes);

/// Adds a line for `inspect`, at the current call site.
void remark(std::string text);

/// Records `hook` at the kernel's end.
void at_exit(std::function<void()> hook);

/// Refuses `break_` and `continue_` in the loop whose body is the current block.
void forbid_jumps(const char* reason);

/// Gives the remedy for synchronisation hazards on the newest shared buffer of this name.
void advise(const std::string& buffer, const char* remedy);

/// Lets the handles that the current block makes outlive it, as those of a role may.
void let_handles_out();

struct Recording {
  const ir::Program& program;
  ir::Kernel& kernel;  ///< without its body, until `once_recorded`
  const ir::Launch& launch;
};

Recording recording();

/// Lets `pass` rewrite the whole kernel, before its shared memory is laid out.
void once_recorded(std::function<void()> pass);

/// Gives each shared buffer its offset, and returns the bytes that all of them take.
i64 place_shared_buffers();

/// Says that all that the current block has recorded is one role's body, for a warning to name.
void mark_role(const char* kind, int registers);

/// Tells staged blocks apart.
u32 current_block();
bool is_open(u32 block);

/// Lives as long as the kernel's recording.
std::shared_ptr<void>& tile_state();

}  // namespace cubist::detail
