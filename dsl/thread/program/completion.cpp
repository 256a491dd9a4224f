// What a kernel gets once its author's code has run: entry and exit code, a launch, and the layout
// of its shared memory.
module;
#include <algorithm>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

void initialize_barriers(Expansion& expansion) {
  for (const BarrierSetup& setup : expansion.kernel().barriers) {
    expansion.call_site = setup.location;
    const Address first{setup.first, {}, true};
    for (int i = 0; i < setup.count; ++i) {
      // A ring that nothing ever uses has counted no arrivals.
      MBarrier{first.plus_bytes(8 * i)}.initialize(std::max(setup.arrivals, 1));
    }
  }
  if (expansion.program.target.has(Feature::clusters)) {
    mbarrier_init_fence();
  }
}

void record_entry(Expansion& expansion) {
  Scope& s = Scope::current();
  const KernelRecorder& kernel = expansion.kernel();
  const bool has_barriers = !kernel.barriers.empty();
  s.if_(s.thread_index() == 0, [&] {
    for (int map = 0; map < static_cast<int>(kernel.launch.tensor_maps.size()); ++map) {
      record(ir::Opcode::tensor_map_prefetch, {}, ir::TensorCopy{.map = map});
    }
    if (has_barriers) {
      initialize_barriers(expansion);
    }
  });
  if (has_barriers && s.cluster_size() > 1) {
    s.cluster_arrive(MemoryOrder::relaxed);
    s.cluster_wait();
  } else if (has_barriers) {
    s.sync_block();
  }
}

/// The most strictly aligned buffers go first, which wastes the least.
std::vector<ir::SharedBuffer*> in_layout_order(ir::Kernel& kernel) {
  std::vector<ir::SharedBuffer*> order;
  order.reserve(kernel.shared_buffers.size());
  for (ir::SharedBuffer& buffer : kernel.shared_buffers) {
    order.push_back(&buffer);
  }
  std::ranges::stable_sort(order, std::greater{}, &ir::SharedBuffer::alignment);
  return order;
}

void lay_out_shared_memory(ir::Kernel& kernel, const Target& target) {
  const i64 end = place_shared_buffers();
  if (end <= target.shared_bytes) {
    return;
  }
  std::string table;
  for (const ir::SharedBuffer* buffer : in_layout_order(kernel)) {
    const std::string bytes = std::to_string(buffer->bytes);
    table += concat("\n", std::string(10 - bytes.size(), ' '), bytes, "  ", buffer->name);
  }
  refuse("the kernel needs ", end, " bytes of shared memory, but ", name_of(target), " has ",
         target.shared_bytes, "; use smaller tiles or fewer stages\n     bytes  buffer", table);
}

ir::ExpressionId total_blocks(const KernelRecorder& kernel) {
  Size blocks = 1;
  for (const Size& count : kernel.grid) {
    blocks = blocks * count;
  }
  require(blocks <= std::numeric_limits<i32>::max(),
          "a grid has at most 2147483647 blocks, but this one would have {}", {blocks});
  require(blocks % kernel.kernel.cluster_size == 0,
          concat("a grid of {} blocks does not divide into clusters of ",
                 kernel.kernel.cluster_size, "; round it up"),
          {blocks});
  return blocks.expression();
}

}  // namespace

i64 place_shared_buffers() {
  i64 end = 0;
  for (ir::SharedBuffer* buffer : in_layout_order(recorder().kernel)) {
    end = ceil_div(end, buffer->alignment) * buffer->alignment;
    buffer->offset = static_cast<int>(end);
    end += buffer->bytes;
  }
  return end;
}

void complete_kernel(Expansion& expansion) {
  KernelRecorder& kernel = expansion.kernel();
  kernel.check_blocks_closed(0);
  if (kernel.grid.empty() || kernel.kernel.block_size == 0) {
    refuse("the kernel ", kernel.kernel.name, " has no launch shape; call s.grid(blocks, threads)");
  }
  const ir::LocationId outer = std::exchange(expansion.call_site, kernel.grid_location);
  kernel.launch.blocks = total_blocks(kernel);
  expansion.call_site = outer;

  // In reverse, as destructors run: what was set up first is needed longest.
  std::for_each(kernel.exit_hooks.rbegin(), kernel.exit_hooks.rend(),
                [](const auto& hook) { hook(); });
  if (!kernel.barriers.empty() || !kernel.launch.tensor_maps.empty()) {
    kernel.at_entry([&] { record_entry(expansion); });
  }
  check_static_divisions(expansion);
  kernel.seal();
  for (const auto& pass : kernel.passes) {
    pass();
  }
  expansion.call_site = kernel.last_shared_buffer;
  lay_out_shared_memory(kernel.kernel, expansion.program.target);
  expansion.call_site = outer;
}

}  // namespace cubist::detail
