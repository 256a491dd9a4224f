module;
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.runtime;

import cubist.ir;
import :allocations;
import :backend;

namespace cubist {
namespace {

using detail::concat;

/// Holds every scalar of every type exactly.
using Exact = long double;
static_assert(std::numeric_limits<Exact>::digits >= 64);

Exact exact_value(DType type, u64 bits) {
  if (is_float(type)) {
    return decode(type, bits);
  }
  return is_signed_integer(type) ? static_cast<Exact>(ir::to_integer(type, bits))
                                 : static_cast<Exact>(bits);
}

std::optional<u64> as_integer(DType type, Exact value) {
  const int width = type == DType::boolean ? 1 : 8 * size_of(type);
  const bool is_signed = is_signed_integer(type);
  const Exact limit = std::ldexp(Exact{1}, is_signed ? width - 1 : width);
  if (!(value >= (is_signed ? -limit : 0) && value < limit) || value != std::trunc(value)) {
    return std::nullopt;
  }
  const u64 bits = value < 0 ? static_cast<u64>(static_cast<i64>(value)) : static_cast<u64>(value);
  return bits & (~u64{0} >> (64 - width));
}

std::optional<u64> as_float(DType type, Exact value, bool may_round) {
  const u64 bits = encode(type, static_cast<f64>(value));
  const Exact held = decode(type, bits);
  if (held == value || std::isnan(value)) {
    return bits;
  }
  // The 8-bit types saturate instead of becoming infinite; rounding moves a value far less.
  const bool overflowed = !std::isfinite(held) || std::abs(value) > (1.125L * std::abs(held)) + 1;
  return may_round && !overflowed ? std::optional(bits) : std::nullopt;
}

std::string spell(DType type, Exact value) {
  std::array<char, 64> text{};
  char* const last = text.data() + text.size();
  char* const end = is_float(type)
                        ? std::to_chars(text.data(), last, static_cast<f64>(value)).ptr
                        : std::to_chars(text.data(), last, value, std::chars_format::fixed).ptr;
  return {text.data(), end};
}

u64 convert_scalar(const ir::Argument& declared, DType given, u64 bits) {
  const Exact value = exact_value(given, bits);
  const std::optional<u64> converted = is_float(declared.type)
                                           ? as_float(declared.type, value, is_float(given))
                                           : as_integer(declared.type, value);
  if (!converted) {
    throw InputError(concat("argument '", declared.name, "' is a scalar ", name_of(declared.type),
                            ", which cannot hold ", spell(given, value)));
  }
  return *converted;
}

void set_tensor(ir::ArgumentValue& value, const TensorView& tensor) {
  value.type = tensor.dtype();
  value.rank = tensor.rank();
  value.bits = reinterpret_cast<std::uintptr_t>(tensor.data());
  static_assert(Extents::capacity == ir::max_rank);
  std::memcpy(value.extents.data(), tensor.extents().data(), sizeof value.extents);
  std::memcpy(value.strides.data(), tensor.strides().data(), sizeof value.strides);
}

/// What cannot convert at all is passed on as it is, for the plan to refuse.
void set_scalar(ir::ArgumentValue& value, const KernelArgument& given,
                const ir::Argument* declared) {
  value.type = given.scalar_type;
  value.rank = 0;
  value.bits = given.scalar_bits;
  if (declared != nullptr && !declared->is_tensor && declared->type != value.type &&
      !is_pair(declared->type) && !is_pair(value.type)) {
    value.bits = convert_scalar(*declared, value.type, value.bits);
    value.type = declared->type;
  }
}

/// The result lasts until this thread's next call, so that a launch allocates nothing.
std::span<const ir::ArgumentValue> values_of(const ir::Plan& plan,
                                             std::span<const KernelArgument> arguments) {
  thread_local std::vector<ir::ArgumentValue> storage;
  std::vector<ir::ArgumentValue>& values = storage;
  values.resize(std::max(values.size(), arguments.size()));
  const bool counts_match = arguments.size() == plan.arguments.size();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    values[i].is_tensor = arguments[i].is_tensor;
    if (arguments[i].is_tensor) {
      set_tensor(values[i], arguments[i].tensor);
    } else {
      set_scalar(values[i], arguments[i], counts_match ? &plan.arguments[i] : nullptr);
    }
  }
  return std::span(values).first(arguments.size());
}

void check_writable(const ir::Plan& plan, std::span<const KernelArgument> arguments) {
  for (std::size_t i = 0; i < std::min(arguments.size(), plan.arguments.size()); ++i) {
    if (arguments[i].tensor.is_read_only() && plan.arguments[i].access != Access::in) {
      throw InputError(concat("argument '", plan.arguments[i].name,
                              "' is written, but its view is read-only; pass a writable tensor"));
    }
  }
}

void check_options(const Program& program, std::span<const KernelArgument> arguments) {
  if (arguments.empty() || !arguments.front().options) {
    return;
  }
  const std::string_view given = *arguments.front().options;
  const std::string_view fixed = program.fixed_options;
  if (given.starts_with(fixed)) {
    return;
  }
  const std::string_view common{fixed.begin(), std::ranges::mismatch(fixed, given).in1};
  const auto line_of = [start = common.rfind('\n') + 1](std::string_view lines) {
    return lines.substr(start, lines.find('\n', start) - start);
  };
  throw InputError(concat("the program was made for ", line_of(fixed), ", but its arguments for ",
                          line_of(given), "; make both from the same options"));
}

/// Says which program it was that refused its arguments.
template <class Call>
auto naming(const Program& program, const Call& call) {
  try {
    return call();
  } catch (const InputError& error) {
    if (program.name.empty()) {
      throw;
    }
    throw InputError(concat(program.name, ": ", error.what()));
  }
}

}  // namespace

void detail::warn_once(const std::string& warning) {
  static std::mutex mutex;
  static std::set<std::string> printed;
  const std::scoped_lock lock(mutex);
  if (printed.insert(warning).second) {
    std::fprintf(stderr, "cubist: warning: %s\n", warning.c_str());
  }
}

void detail::check_workspace(const TensorView& workspace, i64 needed, const ir::Plan& plan,
                             std::span<const ir::ArgumentValue> arguments) {
  if (workspace.is_read_only()) {
    throw InputError("the workspace is written, but its view is read-only; pass a writable tensor");
  }
  if (!workspace.is_dense() || workspace.size_bytes() < needed) {
    throw InputError(concat("the workspace must be ", needed, " contiguous bytes or more, but is ",
                            workspace.describe(), " with strides [", join(workspace.strides()),
                            "]"));
  }
  const auto excess = reinterpret_cast<std::uintptr_t>(workspace.data()) % ir::workspace_alignment;
  if (excess != 0) {
    throw InputError(concat("the workspace must start at a multiple of ", ir::workspace_alignment,
                            " bytes, but starts ", excess, " past one"));
  }
  // All of it counts, since the part that a launch uses differs from device to device.
  const ir::ArgumentValue whole{.type = DType::u8,
                                .rank = 1,
                                .bits = address_of(workspace.data()),
                                .extents = {workspace.size_bytes()},
                                .strides = {1}};
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (ir::may_overlap(whole, arguments[i])) {
      throw InputError(concat("the workspace overlaps argument '", plan.arguments[i].name,
                              "'; pass a tensor or a slice that no argument lies in"));
    }
  }
}

HazardError::HazardError(Verdict verdict)
    : Error(describe(verdict)), verdict_(std::make_shared<const Verdict>(std::move(verdict))) {}

void Executable::launch(const LaunchOptions& options,
                        std::span<const KernelArgument> arguments) const {
  naming(program(), [&] {
    check_options(program(), arguments);
    check_writable(program().plan, arguments);
    loaded_->launch(options, values_of(program().plan, arguments));
  });
  if (detail::Captured* const captured = detail::current_capture()) {
    captured->owners.push_back(loaded_);
    captured->keep(options.workspace);
    for (const KernelArgument& argument : arguments) {
      captured->keep(argument.tensor);
    }
  }
}

i64 Executable::workspace_bytes(std::span<const KernelArgument> arguments) const {
  return naming(program(), [&] {
    check_options(program(), arguments);
    ir::Binding binding;
    binding.bind(program().plan, values_of(program().plan, arguments), loaded_->capacity());
    return binding.workspace_bytes();
  });
}

const Program& Executable::program() const {
  return loaded_->program();
}

std::vector<std::string> Executable::warnings() const {
  return loaded_->warnings();
}

Verdict simulate(const Program& program, const SimulatorOptions& options,
                 std::span<const KernelArgument> arguments) {
  return naming(program, [&] {
    check_options(program, arguments);
    check_writable(program.plan, arguments);
    return detail::run_on_host(program, values_of(program.plan, arguments), options);
  });
}

}  // namespace cubist
