// What the tile level needs to know of the kernel being recorded, and to add to it.
module;
#include <functional>
#include <memory>
#include <string>

export module cubist.thread:hooks;

import cubist.base;
import :call_site;

export namespace cubist::detail {

/// Running counts of recorded operations, from which a ring learns what a consumer did to a slot.
struct Activity {
  int shared_reads = 0;
  int mma_groups = 0;
  int finished_mma_groups = 0;
  int mmas_from_registers = 0;
  u32 block_of_last_group = 0;
};

Activity activity();

/// Groups committed by the current staged block itself, and not by those inside it.
int mma_groups_in_block();

/// Records `body` at the kernel's start. It must use no staged value that was made elsewhere.
void at_entry(FunctionRef<void()> body);

/// Records `hook` at the kernel's end.
void at_exit(std::function<void()> hook);

/// Refuses `break_` and `continue_` in the loop whose body is the current block.
void forbid_jumps(const char* reason);

/// Gives the remedy for synchronisation hazards on the newest shared buffer of this name.
void advise(const std::string& buffer, const char* remedy);

/// Lets the handles that the current block makes outlive it, as those of a role may.
void let_handles_out();

/// Says that all that the current block has recorded is one role's body, for a warning to name.
void mark_role(const char* kind, int registers);

/// Tells staged blocks apart.
u32 current_block();

/// Lives as long as the kernel's recording.
std::shared_ptr<void>& tile_state();

}  // namespace cubist::detail
