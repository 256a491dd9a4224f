module;
#include <algorithm>
#include <deque>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;
import :activity;
import :state;

namespace cubist {

void detail::Activity::note(const ir::Operation& operation) {
  using ir::Opcode;
  const auto is_shared = [&] {
    return operation.get<ir::MemoryAccess>().space != ir::Space::global ? 1 : 0;
  };
  switch (operation.opcode) {
    case Opcode::load:
      shared_reads += is_shared();
      break;
    case Opcode::load_matrix:
      ++shared_reads;
      break;
    case Opcode::store:
      shared_writes += is_shared();
      break;
    case Opcode::atomic:
      shared_writes += operation.get<ir::Atomic>().access.space != ir::Space::global ? 1 : 0;
      break;
    case Opcode::store_matrix:
    case Opcode::copy_async:
    case Opcode::bulk_load:
    case Opcode::tma_load:
      ++shared_writes;
      break;
    case Opcode::wgmma:
      mmas_from_registers += operation.get<ir::Wgmma>().a_registers ? 1 : 0;
      break;
    case Opcode::wgmma_commit:
      ++mma_groups;
      group_blocks.push_back(current_block());
      break;
    case Opcode::wgmma_wait:
      // A wait in a block that opened after the commit might not run.
      if (mma_groups > 0 && current_block() <= group_blocks.back()) {
        finished_mma_groups =
            std::max(finished_mma_groups, mma_groups - operation.get<ir::GroupWait>().pending);
      }
      break;
    default:
      break;
  }
}

int detail::Activity::certain_groups_after(int count) const {
  return static_cast<int>(std::count_if(group_blocks.begin() + count, group_blocks.end(), is_open));
}

detail::Activity& detail::activity() {
  return kernel_tile_state().activity;
}

MmaToken MmaToken::of_newest_group() {
  return MmaToken{detail::activity().mma_groups};
}

int MmaToken::later_groups() const {
  const detail::Activity& activity = detail::activity();
  return activity.certain_groups_after(std::min(groups_, activity.mma_groups));
}

}  // namespace cubist
