// Shared, local, constant and workspace arrays.
module;
#include <bit>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist {
namespace {

using detail::AnyTensor;
using detail::recorder;

/// The number of elements of an array that may take `limit` bytes.
int element_count(const std::string& name, DType type, const std::vector<Size>& extents,
                  const char* kind, i64 limit) {
  i64 count = 1;
  for (const Size& extent : extents) {
    const i64 length = *extent.known();
    if (length < 1) {
      refuse("the array ", name, " cannot have an extent of ", length);
    }
    if (length > limit || count * length * size_of(type) > limit) {
      refuse("the array ", name, " is too large: a ", kind, " array takes at most ", limit,
             " bytes");
    }
    count *= length;
  }
  return static_cast<int>(count);
}

}  // namespace

AnyTensor Scope::allocate_shared(const LocatedText& name, DType type,
                                 const std::vector<Size>& extents, int alignment) {
  const CallSite site{name.here};
  if (alignment < size_of(type) || alignment > 1024 ||
      !std::has_single_bit(static_cast<u32>(alignment))) {
    refuse("the alignment of ", name.text, " must be a power of two from ", size_of(type),
           " to 1024, not ", alignment);
  }
  // An array that merely overflows the target is refused later, in a table with all the others.
  const int count = element_count(name.text, type, extents, "shared", i64{1} << 24);
  std::vector<ir::SharedBuffer>& buffers = recorder().kernel.shared_buffers;
  const auto id = static_cast<ir::SharedBufferId>(buffers.size());
  buffers.push_back(
      {.name = name.text, .type = type, .bytes = count * size_of(type), .alignment = alignment});
  recorder().last_shared_buffer = detail::Expansion::current().location();

  detail::AnyValue start;
  detail::at_entry(
      [&] { start = detail::compute(ir::Opcode::shared_address, DType::u32, {}, id); });
  detail::set_name(detail::Bundle::of(start), name.text);
  AnyTensor tensor = AnyTensor::dense(name.text, type, Address{start, {}, true}, extents);
  tensor.alignment = alignment;
  return tensor;
}

AnyTensor Scope::allocate_local(const LocatedText& name, DType type,
                                const std::vector<Size>& extents) {
  const CallSite site{name.here};
  const int count = element_count(name.text, type, extents, "local", 16384);
  const auto shape = detail::Bundle::line(std::vector(count, detail::AnyValue::constant(type, 0)));
  return AnyTensor::dense(name.text, type, detail::AnyVariable{shape, name.text}, extents);
}

AnyTensor Scope::allocate_constant(const LocatedText& name, DType type,
                                   const std::vector<u64>& bits) {
  const CallSite site{name.here};
  const std::vector<Size> extents{bits.size()};
  element_count(name.text, type, extents, "constant", 65536);
  std::vector<ir::Table>& tables = recorder().kernel.tables;
  const auto id = static_cast<ir::TableId>(tables.size());
  tables.push_back({.name = name.text, .type = type, .elements = bits});
  AnyTensor tensor = AnyTensor::dense(name.text, type, id, extents);
  tensor.kernel = recorder().serial();
  return tensor;
}

AnyTensor Scope::allocate_workspace(const LocatedText& name, DType type,
                                    const std::vector<Size>& extents, bool zeroed) {
  const CallSite site{name.here};
  detail::Expansion& expansion = detail::Expansion::current();
  Size bytes = size_of(type);
  for (const Size& extent : extents) {
    bytes = bytes * extent;
  }
  const Size offset = expansion.reserve_workspace(ceil_div(bytes, ir::workspace_alignment) *
                                                  ir::workspace_alignment);
  expansion.program.plan.scratch.push_back({.name = name.text,
                                            .type = type,
                                            .offset = offset.expression(),
                                            .bytes = bytes.expression(),
                                            .zeroed = zeroed});
  const Size address = Size::from_plan({.kind = ir::ExpressionKind::workspace}) + offset;
  AnyTensor tensor =
      AnyTensor::dense(name.text, type, detail::GlobalStorage{.address = address}, extents);
  tensor.alignment = ir::workspace_alignment;
  return tensor;
}

}  // namespace cubist
