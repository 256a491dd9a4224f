// An operation of your own: each row of x becomes fp8 codes and one scale, as a matmul's
// `row_scales` takes them. docs/how-to/operations.md has every member that a description may have.
module;
#include <algorithm>
#include <boost/hana/define_struct.hpp>
#include <cmath>
#include <compare>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

export module samples.quantise;

import cubist.reference;
export import cubist.operation;

using namespace cubist;

export namespace samples {

struct Quantise {
  static constexpr auto name = "quantise";
  static constexpr auto summary = "scales = row_max(abs(x)) / 448, and codes = x / scales in e4m3";

  // The one list of the kernel's arguments. It holds the caller's views, or their forms (types,
  // extents and strides), or the kernel's parameters.
  template <class As>
  struct Operands {
    BOOST_HANA_DEFINE_STRUCT(Operands, (op::Input<As>, x), (op::Output<As>, codes),
                             (op::Output<As>, scales), (op::Number<As>, least_max));
  };

  // What a caller chooses. On the command line, this is --least-max.
  struct Settings {
    f32 least_max = 1e-6F;
    static constexpr auto list = op::settings(
        op::setting("least_max", &Settings::least_max, "A row's maximum counts as at least this"));
  };

  // All that the code depends on. Calls with equal problems share a kernel.
  using Problem = Operands<op::Forms>;

  // What the tuner chooses.
  struct Config {
    int rows = 1;
    int threads = 128;
    static constexpr auto list =
        op::settings(op::setting("rows", &Config::rows), op::setting("threads", &Config::threads));
  };

  // Refuses what the kernel cannot do, and says what the outputs are.
  static Problem check(Operands<op::Views>& given, const Settings& settings) {
    const TensorView& x = given.x;
    if (x.dtype() != DType::bf16 || x.rank() != 2 || x.extent(1) < 1 || x.extent(1) > 16384) {
      throw InputError("quantise takes a bf16 matrix of 1 to 16384 columns, not " + x.describe());
    }
    given.codes.infer_exactly(DType::e4m3, x.extents());
    given.scales.infer_exactly(DType::f32, {x.extent(0)});
    if (settings.least_max <= 0) {
      throw InputError("quantise divides by least_max, so that must be above 0");
    }
    given.least_max = settings.least_max;
    return op::forms_of(given);
  }

  // Optional: the row count is left to each launch. Without this, each count costs a compile.
  static Problem dynamic(Problem problem, op::Range range) {
    op::make_dynamic("rows", range, 0, problem.x, problem.codes, problem.scales);
    return problem;
  }

  // An untuned call takes the first.
  static std::vector<Config> candidates(const Target&, const Problem& problem) {
    if (problem.x.extents[1] <= 1024) {
      return {{4, 128}, {8, 256}, {1, 128}};
    }
    return {{1, 256}, {1, 128}, {1, 512}};
  }

  static void kernel(Scope& s, const Problem&, const Config& config,
                     const Operands<op::Staged>& staged) {
    const In<bf16, 2> x = staged.x.as<bf16, 2>();
    const int width = x.extent(1).fixed();
    s.grid(ceil_div(x.extent(0), config.rows), config.threads);
    const auto first = s.block_index() * config.rows;
    const auto tile = cast<f32>(to_registers(x.at(first, 0), config.rows, width));
    const auto scale = max(row_max(abs(tile)), staged.least_max.as<f32>()) / 448;
    copy(staged.codes.as<e4m3, 2>().at(first, 0), cast<e4m3>(tile / scale));
    copy(staged.scales.as<f32, 1>().at(first), scale);
  }

  // One row of one output in f64, with what f32 arithmetic may add before the last rounding.
  static op::Reference reference(const Operands<op::Views>& on_host, const Settings& settings) {
    const TensorView x = on_host.x;
    const auto scale_of = [=](i64 row) {
      f64 most = settings.least_max;
      for (const f64 value : reference::values_of(x.select(0, row))) {
        most = std::max(most, std::abs(value));
      }
      return most / 448;
    };
    const auto row_of = [=](std::string_view output, const Extents& row) {
      std::vector<op::Exact> exact;
      const auto add = [&](f64 value) { exact.push_back({value, 0x1p-21 * std::abs(value)}); };
      if (output == "scales") {
        for (i64 each = 0; each < x.extent(0); ++each) {
          add(scale_of(each));
        }
      } else {
        const f64 scale = scale_of(row[0]);
        for (const f64 value : reference::values_of(x.select(0, row[0]))) {
          add(value / scale);
        }
      }
      return exact;
    };
    return {.row = row_of};
  }

  // Optional: inputs that the command can make up, from --rows and --cols.
  struct Sizes {
    i32 rows = 0;
    i32 cols = 0;
    static constexpr auto list =
        op::settings(op::setting("rows", &Sizes::rows, "Rows of x").required(),
                     op::setting("cols", &Sizes::cols, "Columns of x").required());
  };

  static Operands<op::Views> example(const Sizes& sizes, const op::ExampleTypes& types,
                                     const Settings&) {
    return {.x = {nullptr, types.input, {sizes.rows, sizes.cols}}};
  }
};

}  // namespace samples
