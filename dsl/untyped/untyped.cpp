module;
#include <span>
#include <utility>
#include <variant>
#include <vector>

module cubist.untyped;

namespace cubist {

using detail::AnyValue;
using detail::Bundle;

UntypedLine UntypedLine::repeated(DType dtype, int count, f64 number) {
  if (count < 1) {
    refuse("a line has at least one element, not ", count);
  }
  return UntypedLine{
      Bundle::line(std::vector(count, AnyValue::constant(dtype, encode(dtype, number))))};
}

UntypedLine UntypedLine::joined(std::span<const UntypedLine> parts, Here here) {
  const CallSite site{here};
  if (parts.empty()) {
    refuse("a line has at least one element, not 0");
  }
  std::vector<AnyValue> values;
  for (const UntypedLine& part : parts) {
    if (part.dtype() != parts.front().dtype()) {
      refuse("a line cannot hold both ", name_of(parts.front().dtype()), " and ",
             name_of(part.dtype()));
    }
    values.insert(values.end(), part.bundle_.values.begin(), part.bundle_.values.end());
  }
  return UntypedLine{Bundle::line(std::move(values))};
}

UntypedLine UntypedLine::at(int index, Here here) const {
  if (index < 0 || index >= size()) {
    const CallSite site{here};
    refuse("a line of ", size(), " elements has no element ", index);
  }
  return UntypedLine{Bundle::of(bundle_.values[index])};
}

UntypedLine UntypedLine::converted(DType dtype, Here here) const {
  const CallSite site{here};
  return UntypedLine{detail::convert(bundle_, dtype)};
}

UntypedLine UntypedLine::reinterpreted(DType dtype, Here here) const {
  const CallSite site{here};
  const DType own = this->dtype();
  if (size() * size_of(own) % size_of(dtype) != 0 ||
      (own == DType::boolean) != (dtype == DType::boolean)) {
    refuse("a line of ", size(), " ", name_of(own), " cannot be read as ", name_of(dtype));
  }
  return UntypedLine{Bundle::line(detail::reinterpret(bundle_.values, dtype))};
}

UntypedTensor UntypedTensor::shared(Scope& /*s*/, const LocatedText& name, DType dtype,
                                    const std::vector<i64>& extents) {
  UntypedTensor array{Scope::allocate_shared(name, dtype, {extents.begin(), extents.end()}, 128)};
  array.tensor_.writable = true;
  return array;
}

Size UntypedTensor::extent(int axis, Here here) const {
  const CallSite site{here};
  return tensor_.axis(axis).extent;
}

UntypedTensor UntypedTensor::transposed(Here here) const {
  const CallSite site{here};
  return UntypedTensor{tensor_.transposed()};
}

UntypedTensor UntypedTensor::broadcast(int axis, const Size& extent, Here here) const {
  const CallSite site{here};
  return UntypedTensor{tensor_.broadcast(axis, extent)};
}

UntypedTensorTile UntypedTensor::at(const Indices& corner, Here here) const {
  const CallSite site{here};
  tensor_.check_index_count(corner.size());
  if (tensor_.axis_number(-1) == 0) {
    return {{tensor_.broadcast(0, 1), {0, corner.front()}}};
  }
  return {{tensor_, corner}};
}

Value<bool> UntypedTensor::contains(const Indices& at, Here here) const {
  const CallSite site{here};
  return tensor_.contains(at);
}

UntypedLine UntypedTensor::load_or(const Indices& at, const UntypedLine& fallback,
                                   Here here) const {
  const CallSite site{here};
  return UntypedLine{tensor_.load_or(at, fallback.converted(dtype()).bundle())};
}

void UntypedTensor::store_if(const Indices& at, const UntypedLine& line, Here here) const {
  const CallSite site{here};
  tensor_.store_if(at, line.converted(dtype()).bundle());
}

Address UntypedTensor::address(const Indices& at, Here here) const {
  const CallSite site{here};
  return tensor_.unchecked().address(at);
}

UntypedLine UntypedTensor::load_vector(const Indices& at, int count, Here here) const {
  const CallSite site{here};
  return UntypedLine{address(at).load_bundle(dtype(), count, count * size_of(dtype()))};
}

void UntypedTensor::store_vector(const Indices& at, const UntypedLine& line, Here here) const {
  const CallSite site{here};
  address(at).store_bundle(line.converted(dtype()).bundle(), line.size() * size_of(dtype()));
}

detail::AnyTensor detail::declare_tensor(const TypedSpec& typed, Access access) {
  const Spec spec{typed.spec};
  Signature signature{{&spec, 1}};
  AnyTensor tensor = signature.tensor(
      {.type = typed.dtype, .rank = any_rank, .access = access, .demands_tma = false});
  signature.finish();
  tensor.writable = access != Access::in;
  return tensor;
}

}  // namespace cubist
