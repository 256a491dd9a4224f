module;
#include <algorithm>
#include <catch2/catch_message.hpp>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <cstddef>
#include <initializer_list>
#include <iomanip>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

module cubist.conformance;

namespace cubist::conformance {
namespace {

struct FloatFormat {
  int exponent_bits;
  int fraction_bits;
  f64 largest;

  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
};

FloatFormat format_of(DType type) {
  switch (type) {
    case DType::e4m3:
      return {4, 3, 448};
    case DType::e5m2:
      return {5, 2, 57344};
    case DType::f16:
      return {5, 10, 65504};
    case DType::bf16:
      return {8, 7, 0x1.FEp127};
    case DType::tf32:
      return {8, 10, 0x1.FFCp127};
    default:
      return {8, 23, 0x1.FFFFFEp127};
  }
}

bool agree(f64 actual, f64 expected, Tolerance tolerance) {
  if (std::isnan(expected)) {
    return std::isnan(actual);
  }
  if (std::isinf(expected) || (tolerance.relative == 0 && tolerance.absolute == 0)) {
    return to_bits(actual) == to_bits(expected);
  }
  return std::abs(actual - expected) <=
         tolerance.relative * std::abs(expected) + tolerance.absolute;
}

Tensor filled(DType type, const Extents& extents, u8 byte) {
  Tensor tensor = device().allocate(type, extents);
  device().fill_bytes(tensor, byte);
  return tensor;
}

}  // namespace

const Device& device() {
  static const Device chosen = testing::test_device();
  return chosen;
}

Executable load_everywhere(Needs needs, FunctionRef<Program(const Target&)> expand_for) {
  const auto suits = [&](const Target& target) {
    return std::ranges::all_of(needs, [&](Feature feature) { return target.has(feature); });
  };
  if (!suits(device().target())) {
    SKIP(device().name() << " lacks a feature that this test needs");
  }
  for (const Target& target : {sm_80, sm_89, sm_90a, sm_120}) {
    if (device().is_simulator() && suits(target)) {
      INFO("compiling for " << name_of(target));
      REQUIRE_NOTHROW(compile_to_cubin(expand_for(target)));
    }
  }
  return device().load(expand_for(device().target()));
}

Tensor blank(DType type, const Extents& extents) {
  return filled(type, extents, poison);
}

Tensor zeros(DType type, const Extents& extents) {
  return filled(type, extents, 0);
}

Tensor counting(const Extents& extents) {
  const auto count = static_cast<int>(TensorView(nullptr, DType::i32, extents).size());
  return device().upload(tabulate<i32>(count, [](int i) { return i + 1; }), extents);
}

void check_elements(const TensorView& view, FunctionRef<int(int)> expected, Here here) {
  const std::vector<i32> actual = device().download<i32>(view);
  const std::vector<i32> wanted = tabulate<i32>(static_cast<int>(actual.size()), expected);
  const auto [got, want] = std::ranges::mismatch(actual, wanted);
  if (got != actual.end()) {
    FAIL_CHECK(here.where.file_name()
               << ':' << here.where.line() << ": element " << got - actual.begin() << " is " << *got
               << ", not " << *want);
  }
  CHECK_FALSE(actual.empty());
}

std::string ptx_of(const Executable& executable) {
  return compile_to_cubin(executable.program(), {.ptx = true}).ptx;
}

int occurrences(std::string_view text, std::string_view part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) {
    ++count;
  }
  return count;
}

f64 value_of(DType type, u64 bits) {
  if (type == DType::f64) {
    return from_bits<f64>(bits);
  }
  if (type == DType::f32 || type == DType::tf32) {
    return from_bits<f32>(bits);
  }
  const FloatFormat format = format_of(type);
  const int top = (1 << format.exponent_bits) - 1;
  const int exponent = static_cast<int>(bits >> format.fraction_bits) & top;
  const int fraction = static_cast<int>(bits) & ((1 << format.fraction_bits) - 1);
  const f64 sign = (bits >> (format.exponent_bits + format.fraction_bits) & 1) != 0 ? -1 : 1;
  // e4m3 has no infinity, and one NaN of each sign.
  if (exponent == top && (type != DType::e4m3 || fraction == 7)) {
    return fraction == 0 ? sign * infinity : std::numeric_limits<f64>::quiet_NaN();
  }
  const int significand = fraction + (exponent == 0 ? 0 : 1 << format.fraction_bits);
  return sign *
         std::ldexp(significand, std::max(exponent, 1) - format.bias() - format.fraction_bits);
}

f64 rounded(DType type, f64 value) {
  if (type == DType::f64 || std::isnan(value) || value == 0) {
    return value;
  }
  const FloatFormat format = format_of(type);
  f64 nearest = value;
  if (std::isfinite(value)) {
    const int unit = std::max(std::ilogb(value), 1 - format.bias()) - format.fraction_bits;
    const f64 units = std::ldexp(value, -unit);
    nearest = std::ldexp(type == DType::tf32 ? std::round(units) : std::nearbyint(units), unit);
  }
  if (std::abs(nearest) <= format.largest) {
    return nearest;
  }
  return std::copysign(size_of(type) == 1 ? format.largest : f64{infinity}, value);
}

Value<u64> Sheet::load(FunctionRef<u64(int)> bits) {
  const std::size_t row = tables_->inputs.size() / threads_;
  for (int i = 0; i < threads_; ++i) {
    tables_->inputs.push_back(bits(i));
  }
  return inputs_.unchecked()(row, Scope::current().global_index());
}

void Sheet::add_row(const Value<u64>& bits, DType type, Tolerance tolerance, Here here,
                    FunctionRef<u64(int)> expected) {
  const CallSite site{here};
  outputs_.unchecked()(tables_->rows.size(), Scope::current().global_index()) = bits;
  tables_->rows.push_back({type, tolerance, here, tabulate<u64>(threads_, expected)});
}

void Sheet::check_row(const Row& row, const u64* actual) {
  for (std::size_t i = 0; i < row.expected.size(); ++i) {
    INFO(row.here.where.file_name()
         << ':' << row.here.where.line() << ": " << name_of(row.type) << " in thread " << i);
    const u64 wanted = row.expected[i];
    if (!is_float(row.type) && actual[i] != wanted) {
      FAIL_CHECK(std::hex << "0x" << actual[i] << " should be 0x" << wanted);
      return;
    }
    if (is_float(row.type) &&
        !agree(value_of(row.type, actual[i]), from_bits<f64>(wanted), row.tolerance)) {
      FAIL_CHECK(std::setprecision(17)
                 << value_of(row.type, actual[i]) << " should be " << from_bits<f64>(wanted));
      return;
    }
  }
  SUCCEED();
}

void Sheet::run(Needs needs, Shape shape, FunctionRef<void(Scope&, Sheet&)> body) {
  const int threads = shape.blocks * shape.threads;
  Tables tables;
  const auto kernel = [&](Scope& s, In<u64, 2> inputs, Out<u64, 2> outputs) {
    s.grid(shape.blocks, shape.threads);
    tables = {};
    Sheet sheet{inputs, outputs, threads, tables};
    body(s, sheet);
  };
  const TensorSpec table = cubist::shape(dynamic, threads);
  const Executable executable = build(needs, kernel, table, table);

  const Tensor inputs = device().upload(tables.inputs, {tables.inputs.size() / threads, threads});
  const Tensor outputs = blank(DType::u64, {tables.rows.size(), threads});
  executable(inputs, outputs);
  const std::vector<u64> actual = device().download<u64>(outputs);
  REQUIRE_FALSE(tables.rows.empty());
  for (std::size_t row = 0; row < tables.rows.size(); ++row) {
    check_row(tables.rows[row], &actual[row * threads]);
  }
  if (device().is_simulator()) {
    CHECK(executable.warnings().empty());
  }
}

}  // namespace cubist::conformance
