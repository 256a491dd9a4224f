module;
#include <algorithm>
#include <exception>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

bool is_in_later_block(Expansion* expansion, u32 born) {
  return expansion != nullptr && expansion->kernel().depth() > 0 &&
         expansion->kernel().block_serial() > born;
}

std::string describe_block(Expansion& expansion) {
  return "the staged block at " +
         expansion.program.locations.describe(expansion.kernel().block_location());
}

}  // namespace

void Birth::begin() {
  born_ = latest_serial();
  Expansion* expansion = Expansion::current_or_null();
  if (expansion != nullptr && !expansion->inside_dsl && expansion->kernel().depth() > 0) {
    block_ = expansion->kernel().block_serial();
    location_ = static_cast<u32>(expansion->location());
    expansion->kernel().count_handle(block_, expansion->location(), 1);
  }
}

void Birth::let_out() {
  if (block_ != 0) {
    recorder().count_handle(block_, ir::LocationId{location_}, -1);
    block_ = 0;
  }
}

void Birth::end() const noexcept {
  Expansion* expansion = Expansion::current_or_null();
  if (expansion != nullptr && block_ != 0) {
    expansion->kernel().count_handle(block_, ir::LocationId{location_}, -1);
  }
  if (is_in_later_block(expansion, born_) && !expansion->inside_dsl &&
      expansion->pending_error.empty() && std::uncaught_exceptions() == 0) {
    expansion->pending_error = concat(
        expansion->program.locations.describe(expansion->location()),
        ": at or after this line, a container of staged values or handles from outside ",
        describe_block(*expansion),
        " is replaced, resized or cleared, or is moved from, which would happen once, on the "
        "host; hold the values in Vars and assign to each element, or pass on a copy");
  }
}

void Birth::check_rebinding(std::string_view what, std::string_view remedy) const {
  Expansion* expansion = Expansion::current_or_null();
  if (is_in_later_block(expansion, born_)) {
    refuse("this assigns to ", what, " from outside ", describe_block(*expansion),
           ", which would only rename it on the host; ", remedy);
  }
}

void KernelRecorder::count_handle(u32 block_serial, ir::LocationId location, int change) {
  const auto block = std::ranges::find(blocks_, block_serial, &Block::serial);
  if (block != blocks_.end()) {
    block->live_handles[location] += change;
  }
}

void KernelRecorder::note_escaped_handles() {
  Block& block = blocks_.back();
  for (const auto& [location, count] : block.live_handles) {
    if (count > 0 && !block.lets_handles_out && escape_.empty()) {
      escape_ = concat(expansion_->program.locations.describe(location),
                       ": at or after this line, a staged value or handle is put into a container "
                       "from outside ",
                       describe_block(*expansion_),
                       ", which would happen once, on the host; declare a Var or make the handle "
                       "before the block, "
                       "or declare the container inside it");
    }
  }
  block.live_handles.clear();
}

}  // namespace cubist::detail
