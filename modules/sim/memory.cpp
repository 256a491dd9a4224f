// Global memory: the buffers of arguments and of the workspace.
module;
#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :memory;

namespace cubist::sim {
namespace {

/// The axes that have more than one distinct element, smallest stride first.
std::vector<int> axes_by_stride(const ir::ArgumentValue& view) {
  std::vector<int> axes;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.extents[axis] > 1 && view.strides[axis] > 0) {
      axes.push_back(axis);
    }
  }
  std::ranges::sort(axes, {}, [&](int axis) { return view.strides[axis]; });
  return axes;
}

bool is_payload(DType type) {
  return type != DType::boolean && !(is_integer(type) && size_of(type) >= 4);
}

}  // namespace

std::string describe(const Element& element) {
  return element.coordinates.empty()
             ? element.buffer
             : detail::concat(element.buffer, '[', detail::join(element.coordinates), ']');
}

Buffer::Buffer(std::string buffer_name, const ir::ArgumentValue& view)
    : name(std::move(buffer_name)),
      view_(view),
      span_(view.span_bytes()),
      run_(size_of(view.type)) {
  u64 reach = run_;
  for (const int axis : axes_by_stride(view)) {
    const u64 extent = view.extents[axis];
    const u64 stride = view.strides[axis] * size_of(view.type);
    if (outer_.empty() && stride <= run_) {
      run_ += (extent - 1) * stride;
    } else {
      outer_.insert(outer_.begin(), {.extent = extent, .stride = stride, .reach = reach});
    }
    reach += (extent - 1) * stride;
  }
}

u64 Buffer::run_at(u64 offset, std::size_t axis) const {
  if (axis == outer_.size()) {
    return offset < run_ ? run_ - offset : 0;
  }
  // Only a view whose axes interleave takes more than one try.
  const auto [extent, stride, reach] = outer_[axis];
  for (u64 count = std::min(offset / stride + 1, extent); count > 0; --count) {
    const u64 rest = offset - (count - 1) * stride;
    if (rest >= reach) {
      break;
    }
    if (const u64 run = run_at(rest, axis + 1); run > 0) {
      return run;
    }
  }
  return 0;
}

bool Buffer::holds_strided(u64 offset, u64 bytes) const {
  for (const u64 end = offset + bytes; offset < end;) {
    const u64 run = run_at(offset, 0);
    if (run == 0) {
      return false;
    }
    offset += run;
  }
  return true;
}

Element Buffer::element_at(u64 address) const {
  Element element{.buffer = name, .coordinates = std::vector<i64>(view_.rank)};
  i64 rest = static_cast<i64>(address - base()) / size_of(type());
  std::vector<int> axes = axes_by_stride(view_);
  std::ranges::reverse(axes);
  for (const int axis : axes) {
    element.coordinates[axis] = rest / view_.strides[axis];
    rest %= view_.strides[axis];
  }
  if (view_.rank > 0) {
    element.coordinates.back() += rest;
  }
  return element;
}

GlobalMemory::GlobalMemory(const ir::Program& program, std::span<const ir::ArgumentValue> arguments,
                           std::span<const ArgumentMemory> memories,
                           const SimulatorOptions& options, ir::Binding& binding) {
  const ir::Plan& plan = program.plan;
  const ir::Capacity capacity = ir::modelled_capacity(program, options.sm_count);
  binding.bind(plan, arguments, capacity);
  const u64 workspace = allocate_workspace(binding.workspace_bytes());
  binding.bind(plan, arguments, capacity, workspace);

  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].is_tensor) {
      Buffer& buffer = buffers_.emplace_back(plan.arguments[i].name, arguments[i]);
      buffer.writable = plan.arguments[i].access != Access::in;
      buffer.skipped = options.synchronisation_only && is_payload(buffer.type());
      buffer.memory = memories.empty() ? ArgumentMemory{} : memories[i];
      buffer.is_checked = options.checks && buffer.memory.allocation != nullptr;
    }
  }
  for (const ir::Scratch& part : plan.scratch) {
    add_scratch(part, workspace + binding[part.offset], binding[part.bytes], options);
  }
  std::ranges::stable_partition(buffers_, &Buffer::writable);
}

void GlobalMemory::Free::operator()(void* memory) const {
  std::free(memory);
}

u64 GlobalMemory::allocate_workspace(i64 bytes) {
  // calloc's pages cost nothing until they are touched.
  constexpr u64 alignment = ir::workspace_alignment;
  workspace_.reset(std::calloc(bytes + alignment, 1));
  if (!workspace_) {
    throw OutOfMemory(
        detail::concat("the simulator cannot allocate a workspace of ", bytes, " bytes"));
  }
  return (std::bit_cast<u64>(workspace_.get()) + alignment - 1) / alignment * alignment;
}

void GlobalMemory::add_scratch(const ir::Scratch& part, u64 address, i64 bytes,
                               const SimulatorOptions& options) {
  const ir::ArgumentValue view{.type = part.type,
                               .rank = 1,
                               .bits = address,
                               .extents = {bytes / size_of(part.type)},
                               .strides = {1}};
  Buffer& buffer = buffers_.emplace_back(part.name, view);
  buffer.writable = true;
  buffer.is_scratch = true;

  Origin origin = Origin::none;
  if (!part.zeroed && !options.clusters.empty()) {
    origin = Origin::skipped;  // A cluster that does not run may be the one to write it.
  } else if (!part.zeroed && options.checks) {
    origin = Origin::never_written;
  }
  buffer.taints = TaintMap(bytes + granule, origin);
  if (!part.zeroed && !options.synchronisation_only) {
    std::memset(host_pointer(address), 0xFF, bytes);  // NaN in every float type
  }
}

void GlobalMemory::mark_unsimulated_writes(bool left_work_out) {
  for (const Buffer& buffer : buffers_) {
    if (buffer.memory.allocation != nullptr && buffer.writable &&
        (buffer.skipped || left_work_out)) {
      buffer.memory.allocation->mark_written(buffer.base(), buffer.span());
    }
  }
}

const Buffer* GlobalMemory::nearest(u64 address) const {
  const auto distance = [&](const Buffer& buffer) {
    return address < buffer.base() ? buffer.base() - address
                                   : address - std::min(address, buffer.base() + buffer.span());
  };
  const auto found = std::ranges::min_element(buffers_, {}, distance);
  return found == buffers_.end() ? nullptr : &*found;
}

}  // namespace cubist::sim
