// A user's operation with a part of every kind, for the tests of what a description gives.
module;
#include <boost/hana/define_struct.hpp>
#include <cmath>
#include <compare>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

export module tests.shift;

import cubist.reference;
export import cubist.operation;

using namespace cubist;

export namespace tests {

enum class Sign : u8 { plus, minus };

struct Shift {
  static constexpr auto name = "shift";
  static constexpr auto summary =
      "out = x + sign * by + bias, and total = the sum of each row of x";

  template <class As>
  struct Operands {
    BOOST_HANA_DEFINE_STRUCT(Operands, (op::Input<As>, x), (op::Output<As>, out),
                             (op::Output<As>, total), (op::Number<As>, by),
                             (std::optional<op::Input<As>>, bias));
  };

  struct Settings {
    f32 by = 1;
    Sign sign = Sign::plus;

    static constexpr auto list =
        op::settings(op::setting("by", &Settings::by, "What is added"),
                     op::setting("sign", &Settings::sign, "Its sign").among("plus minus"));
  };

  struct Sizes {
    int rows = 0;
    int columns = 32;

    static constexpr auto list =
        op::settings(op::setting("rows", &Sizes::rows).required(),
                     op::setting("columns", &Sizes::columns).within(1, 256));
  };

  struct Problem : Operands<op::Forms> {
    Sign sign = Sign::plus;

    friend std::strong_ordering operator<=>(const Problem&, const Problem&) = default;
  };

  struct Config {
    int rows = 1;
    bool is_wrong = false;

    static constexpr auto list =
        op::settings(op::setting("rows", &Config::rows), op::setting("wrong", &Config::is_wrong));
  };

  static Problem check(Operands<op::Views>& x, const Settings& settings) {
    if (x.x.dtype() != DType::f32 || x.x.rank() != 2) {
      throw InputError("shift takes a matrix of f32, not " + x.x.describe());
    }
    x.out.infer_exactly(DType::f32, x.x.extents());
    x.total.infer_exactly(DType::f32, {x.x.extent(0)});
    x.by = settings.by;
    const bool is_in_place = x.x.data() != nullptr && x.out.data() == x.x.data();
    Problem problem{op::forms_of(x), settings.sign};
    problem.out.in_place_with = is_in_place ? "x" : "";
    return problem;
  }

  static Problem dynamic(Problem problem, op::Range range) {
    op::make_dynamic("rows", range, 0, problem.x, problem.out, problem.total);
    return problem;
  }

  static std::vector<op::FixedOption> options(const Problem& problem) {
    return {{"sign", problem.sign == Sign::plus ? "plus" : "minus"}};
  }

  static std::vector<Config> candidates(const Target& /*target*/, const Problem& problem) {
    const int rows = problem.x.extents[0] > 16 ? 4 : 1;
    return {{.rows = rows}, {.rows = 2}, {.rows = 2, .is_wrong = true}};
  }

  static void kernel(Scope& s, const Problem& problem, const Config& config,
                     const Operands<op::Staged>& x) {
    if (config.rows < 1 || config.rows > 8) {
      throw InputError("a block takes 1 to 8 rows");
    }
    const int width = x.x.extent(1).fixed();
    s.grid(ceil_div(x.x.extent(0), config.rows));
    const Value<i32> row = s.block_index() * config.rows;
    const auto tile = to_registers(x.x.as<f32, 2>().at(row, 0), config.rows, width);
    auto shifted = tile + (problem.sign == Sign::plus ? 1 : -1) * x.by.as<f32>();
    if (x.bias) {
      shifted = shifted + to_registers(x.bias->as<f32, 1>().at(0), 1, width);
    }
    copy(x.total.as<f32, 1>().broadcast(1, 1).at(row, 0),
         row_sum(tile) + (config.is_wrong ? 1 : 0));
    copy(x.out.as<f32, 2>().at(row, 0), shifted);
  }

  static op::Reference reference(const Operands<op::Views>& on_host, const Settings& settings) {
    const auto row = [=](std::string_view output, const Extents& at) {
      std::vector<op::Exact> exact;
      if (output == "total") {
        for (i64 i = 0; i < on_host.x.extent(0); ++i) {
          op::Exact& total = exact.emplace_back();
          for (const f64 x : reference::values_of(on_host.x.select(0, i))) {
            total = {total.value + x, total.slack + std::abs(x) * 0x1p-20};
          }
        }
        return exact;
      }
      const std::vector<f64> bias = on_host.bias ? reference::values_of(*on_host.bias)
                                                 : std::vector<f64>(on_host.x.extent(1));
      const f64 by = settings.sign == Sign::plus ? settings.by : -settings.by;
      for (const f64 x : reference::values_of(on_host.x.select(0, at[0]))) {
        exact.push_back({x + by + bias[exact.size()], (std::abs(x) + std::abs(by)) * 0x1p-23});
      }
      return exact;
    };
    return {.row = row};
  }

  static Operands<op::Views> example(const Sizes& sizes, const op::ExampleTypes& types,
                                     const Settings& /*settings*/) {
    return {.x = {nullptr, types.input, {sizes.rows, sizes.columns}}};
  }
};

}  // namespace tests
