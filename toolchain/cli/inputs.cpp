module;
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.command;

import cubist.command.input_files;
import cubist.reference;
import :inputs;
import :source;

namespace cubist::cli {
namespace {

using detail::concat;

/// The name of the one tensor that is enough for a call, if there is such a one.
std::optional<std::string> only_input(const op::Operation& operation) {
  std::vector<std::string> names;
  for (const op::OperandInfo& operand : operation.operands) {
    if (operand.access != Access::out && !operand.is_optional) {
      names.push_back(operand.name + (operand.is_list ? "0" : ""));
    }
  }
  return names.size() == 1 ? std::optional(names.front()) : std::nullopt;
}

std::optional<InputFiles> open_files(const Source& source) {
  source.check_complete();
  if (source.files.empty()) {
    return std::nullopt;
  }
  return InputFiles(source.files, only_input(source.operation()));
}

/// As many as the files have of "x0", "x1" and so on, so that one missing among them is refused.
i64 list_length(const InputFiles& files, const std::string& list) {
  return std::ranges::count_if(files.names(), [&](const std::string& name) {
    return name.starts_with(list) && name != list &&
           name.find_first_not_of("0123456789", list.size()) == std::string::npos;
  });
}

NamedTensors layouts_in(const InputFiles& files, const op::Operation& operation) {
  NamedTensors layouts;
  for (const auto& [name, access, is_optional, is_list] : operation.operands) {
    if (is_list) {
      for (i64 position = list_length(files, name) - 1; position >= 0; --position) {
        layouts[concat(name, position)] = files.layout(concat(name, position));
      }
    } else if (access != Access::out && (!is_optional || files.contains(name))) {
      layouts[name] = files.layout(name);
    }
  }
  return layouts;
}

bool is_same_work(const op::AnyCall& one, const op::AnyCall& other) {
  return !one.problem()->precedes(*other.problem()) && !other.problem()->precedes(*one.problem()) &&
         one.formula() == other.formula() &&
         std::ranges::equal(one.arguments(), other.arguments(), {}, &KernelArgument::scalar_bits,
                            &KernelArgument::scalar_bits);
}

/// A tensor with the layout of `view`, over the memory of `elements`.
Tensor arranged_as(const TensorView& view, Tensor elements) {
  if (view.span_bytes() > elements.span_bytes()) {
    throw InputError(concat("the operation reads ", elements.describe(), " as ", view.describe(),
                            ", which takes more bytes"));
  }
  const TensorView arranged(elements.data(), view.dtype(), view.extents(), view.strides());
  return {arranged, std::make_shared<Tensor>(std::move(elements))};
}

Tensor converted(Tensor stored, DType dtype) {
  if (stored.dtype() == dtype) {
    return stored;
  }
  Tensor wide = Device::simulator().allocate(dtype, stored.extents());
  auto* next = static_cast<std::byte*>(wide.data());
  for (const f64 value : reference::values_of(stored)) {
    const u64 bits = encode(dtype, value);
    std::memcpy(next, &bits, size_of(dtype));
    next += size_of(dtype);
  }
  return wide;
}

}  // namespace

NamedTensors views_of(const Storage& storage) {
  return {storage.begin(), storage.end()};
}

Tensor copy_to(const Device& device, const TensorView& host) {
  const TensorView elements(host.data(), host.dtype(), {host.span_bytes() / size_of(host.dtype())});
  return arranged_as(host, device.upload(elements));
}

std::string describe_tensors(const op::AnyCall& call) {
  std::vector<std::string> shapes;
  for (const op::Operand& operand : call.operands()) {
    shapes.push_back(operand.name + " " + operand.view.describe());
  }
  return detail::join(shapes);
}

Inputs::Inputs(const Source& source)
    : operation_(&source.operation()),
      files_(open_files(source)),
      request_(request_for(source, source.settings)),
      call_(source.operation().check(request_)) {
  if (files_) {
    std::vector<std::string> used;
    for (const op::Operand& operand : call_.operands()) {
      if (operand.access != Access::out) {
        used.push_back(operand.name);
      }
    }
    files_->check_use(used);
  }
  check_types(source);
  check_flags(source);
}

op::Request Inputs::request_for(const Source& source, const op::SettingValues& settings) const {
  const op::Operation& operation = source.operation();
  op::Request request{.settings = settings, .out_dtype = source.out_dtype};
  if (files_) {
    request.tensors = layouts_in(*files_, operation);
  } else {
    request = operation.example(request, source.sizes, source.dtype.value_or(DType::bf16));
  }
  request.wanted.insert(request.wanted.end(), source.wanted.begin(), source.wanted.end());
  return operation.for_command(request);
}

void Inputs::check_types(const Source& source) const {
  bool has_dtype = !source.dtype;
  bool has_out_dtype = !source.out_dtype;
  for (const auto& [name, access, view] : call_.operands()) {
    has_dtype = has_dtype || view.dtype() == source.dtype;
    has_out_dtype = has_out_dtype || (access == Access::out && view.dtype() == source.out_dtype);
    // The operation would take it for the whole number that was meant.
    if (source.rounded && access != Access::in && is_integer(view.dtype())) {
      throw InputError(concat(*source.rounded, ": an ", name_of(view.dtype()), " result takes ",
                              "whole numbers that f32 holds, as it does all up to 2^24; ask for a ",
                              "float result with --out-dtype"));
    }
  }
  if (!has_dtype || !has_out_dtype) {
    throw InputError(concat(has_dtype ? "--out-dtype" : "--dtype", " has no effect on ",
                            source.name(), ", whose tensors are ", describe_tensors(call_)));
  }
}

/// Refuses a flag without which the call would be the same.
void Inputs::check_flags(const Source& source) const {
  for (const op::SettingInfo& info : source.operation().settings) {
    op::SettingValues others = source.settings;
    if (info.kind != op::SettingInfo::Kind::flag || !info.fallback ||
        others.erase(info.name) == 0) {
      continue;
    }
    std::optional<op::AnyCall> without;
    try {
      without = source.operation().check(request_for(source, others));
    } catch (const InputError&) {
      continue;
    }
    if (is_same_work(call_, *without)) {
      throw InputError(concat(std::get<bool>(*info.fallback) ? "--no" : "-",
                              source.option_of(info).substr(1), " has no effect on ",
                              describe_tensors(call_), "; see --help"));
    }
  }
}

void Inputs::check_size() const {
  i64 left = max_gibibytes << 30;
  for (const auto& [name, access, layout] : call_.operands()) {
    if (layout.span_bytes() > left) {
      throw InputError(concat(name, " is ", layout.describe(), ", of ", layout.span_bytes(),
                              " bytes, and the limit for all tensors together is ", max_gibibytes,
                              " GiB"));
    }
    left -= layout.span_bytes();
  }
}

Storage Inputs::load(u64 seed) const {
  check_size();
  if (!files_) {
    return call_.random_tensors(seed);
  }
  const Device host = Device::simulator();
  Storage storage;
  for (const auto& [name, access, layout] : call_.operands()) {
    if (access == Access::out) {
      storage[name] = host.allocate(layout.dtype(), layout.extents());
      host.fill_bytes(storage[name], 0xFF);
    } else {
      storage[name] = arranged_as(layout, converted(files_->read(name), layout.dtype()));
    }
  }
  return storage;
}

std::vector<KernelArgument> Inputs::arguments(const Storage& storage) const {
  return operation_->check({.tensors = views_of(storage), .settings = request_.settings})
      .arguments();
}

}  // namespace cubist::cli
