// The launch's shape, and each thread's place in it.
module;
#include <algorithm>
#include <array>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist {
namespace {

using detail::compute;
using detail::Expansion;
using detail::recorder;
using ir::Opcode;

Value<i32> position(Opcode opcode, const char* name, Here here) {
  const CallSite site{here};
  return Value<i32>{compute(opcode, DType::i32)}.named(name);
}

const std::vector<Size>& grid_with_axis(int axis) {
  const std::vector<Size>& grid = recorder().grid;
  if (grid.empty()) {
    refuse("the grid is not set yet; call s.grid() first");
  }
  if (axis < 0 || axis >= static_cast<int>(grid.size())) {
    refuse("the grid has ", grid.size(), " axes, so it has no axis ", axis);
  }
  return grid;
}

}  // namespace

Scope& Scope::current() {
  static Scope scope;
  return scope;
}

const Target& Scope::target() const {
  return Expansion::current().program.target;
}

Size Scope::sm_count() const {
  return Size::from_plan({.kind = ir::ExpressionKind::sm_count});
}

Size Scope::resident_clusters() const {
  const auto kernel = static_cast<int>(Expansion::current().program.kernels.size());
  return Size::from_plan({.kind = ir::ExpressionKind::resident_clusters, .argument = kernel});
}

void Scope::kernel(const std::string& name, detail::Body body, Here here) {
  const CallSite site{here};
  Expansion& expansion = Expansion::current();
  if (!expansion.kernel().is_blank() || expansion.kernel().depth() > 0) {
    refuse(
        "s.kernel() starts a kernel of its own, but staged code outside any s.kernel() comes "
        "before it; move that code into one");
  }
  expansion.next_kernel(name);
  site.call_back(body);
  expansion.next_kernel(expansion.program.name);
}

void Scope::grid(std::initializer_list<Size> blocks, int threads, Here here) {
  const CallSite site{here};
  if (!recorder().grid.empty()) {
    refuse("the grid is already set; for a second kernel, use s.kernel()");
  }
  for (const Size& count : blocks) {
    detail::require(count >= 0, "a grid cannot have {} blocks", {count});
  }
  recorder().grid = blocks;
  recorder().grid_location = Expansion::current().location();
  if (threads != 0) {
    set_block_size(threads);
  }
}

void Scope::grid(const Size& blocks, int threads, Here here) {
  grid(std::initializer_list<Size>{blocks}, threads, here);
}

void Scope::set_block_size(int threads, Here here) {
  const CallSite site{here};
  int& size = recorder().kernel.block_size;
  if (threads < 1 || threads > Target::max_block_size) {
    refuse("a block has 1 to ", Target::max_block_size, " threads, not ", threads);
  }
  if (size != 0 && size != threads) {
    refuse("the block has ", size, " threads already, but this needs ", threads,
           "; leave the thread count out of s.grid() when roles give it");
  }
  size = threads;
}

void Scope::set_cluster_size(int blocks, Here here) {
  const CallSite site{here};
  if (blocks < 1 || blocks > Target::max_cluster_size) {
    refuse("a cluster has 1 to ", Target::max_cluster_size, " blocks, not ", blocks);
  }
  if (blocks > 1 && !target().has(Feature::clusters)) {
    refuse(name_of(target()), " has no clusters; ask s.target().has(Feature::clusters) first");
  }
  if (recorder().cluster_size_used && blocks != recorder().kernel.cluster_size) {
    refuse("the cluster size has already been relied on; set it at the start of the kernel");
  }
  recorder().kernel.cluster_size = blocks;
}

void Scope::set_blocks_per_sm(int blocks, Here here) {
  const CallSite site{here};
  if (blocks < 1) {
    refuse("at least one block must fit on an SM, not ", blocks);
  }
  recorder().kernel.blocks_per_sm = blocks;
  recorder().kernel.seeks_occupancy = false;
  recorder().blocks_per_sm_given = true;
}

void Scope::wait_for_previous_kernel(Here here) {
  const CallSite site{here};
  if (target().has(Feature::dependent_launch)) {
    recorder().launch.dependent = true;
    detail::record(Opcode::dependency_wait);
  }
}

void Scope::release_next_kernel(Here here) {
  const CallSite site{here};
  if (target().has(Feature::dependent_launch)) {
    detail::record(Opcode::launch_dependents);
  }
}

Value<i32> Scope::thread_index(Here here) const {
  return position(Opcode::thread_index, "thread", here);
}

Value<i32> Scope::lane(Here here) const {
  const CallSite site{here};
  return (thread_index() % warp_size).named("lane");
}

Value<i32> Scope::warp(Here here) const {
  const CallSite site{here};
  std::optional<detail::AnyValue>& warp = recorder().warp_index;
  if (!warp) {
    // The shuffle lets ptxas use uniform registers; the mask gives the range back to our passes.
    detail::at_entry(
        [&] { warp = (shuffle(thread_index() / warp_size, 0) & 31).named("warp").any(); });
  }
  return Value<i32>{*warp};
}

Value<i32> Scope::block_index(int axis, Here here) const {
  const CallSite site{here};
  const std::vector<Size>& grid = grid_with_axis(axis);
  Size faster = 1;
  for (int inner = 0; inner < axis; ++inner) {
    faster = faster * grid[inner];
  }
  const Value<i32> rest = position(Opcode::block_index, "block", {}) / faster;
  const bool is_slowest =
      std::all_of(grid.begin() + axis + 1, grid.end(), [](const Size& n) { return n.is(1); });
  return is_slowest ? rest : rest % grid[axis];
}

Size Scope::block_count(int axis, Here here) const {
  const CallSite site{here};
  return grid_with_axis(axis)[axis];
}

int Scope::block_size(Here here) const {
  const CallSite site{here};
  if (recorder().kernel.block_size == 0) {
    refuse("the block's size is not set yet; give it to s.grid() first");
  }
  return recorder().kernel.block_size;
}

int Scope::cluster_size() const {
  recorder().cluster_size_used = true;
  return recorder().kernel.cluster_size;
}

int Scope::blocks_per_sm() const {
  return recorder().kernel.blocks_per_sm;
}

Value<i32> Scope::cluster_rank(Here here) const {
  return cluster_size() == 1 ? Value<i32>{0} : position(Opcode::cluster_rank, "rank", here);
}

Value<i32> Scope::cluster_index(Here here) const {
  const CallSite site{here};
  return position(Opcode::block_index, "block", {}) / cluster_size();
}

Size Scope::global_size(Here here) const {
  const CallSite site{here};
  Size threads = block_size();
  for (const Size& blocks : grid_with_axis(0)) {
    threads = threads * blocks;
  }
  return threads;
}

detail::AnyValue Scope::global_index_as(DType type, Here here) const {
  const CallSite site{here};
  const Value<i32> block = position(Opcode::block_index, "block", {});
  if (type == DType::i64) {
    const Value<i64> first = cast<i64>(block) * block_size();
    return (first + cast<i64>(thread_index())).any();
  }
  detail::require(global_size() <= std::numeric_limits<i32>::max(),
                  "the grid's {} threads cannot be numbered in i32; use s.global_index<i64>()",
                  {global_size()});
  const Value<i32> first = block * block_size();
  return (first + thread_index()).any();
}

}  // namespace cubist
