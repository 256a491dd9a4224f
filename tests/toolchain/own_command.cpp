// A user's command, for an operation with every kind of operand and of option.
#include <algorithm>
#include <boost/hana/define_struct.hpp>
#include <cmath>
#include <compare>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

import cubist.command;
import cubist.operation;

namespace {

using namespace cubist;

struct Blend {
  static constexpr auto name = "blend";
  static constexpr auto summary =
      "out = clamp(mean(x0, x1...) + seed), negated = -out, total += out";

  template <class As>
  struct Operands {
    BOOST_HANA_DEFINE_STRUCT(Operands, (std::vector<op::Input<As>>, x), (op::Output<As>, out),
                             (std::optional<op::Output<As>>, negated),
                             (std::optional<op::InputOutput<As>>, total), (op::Number<As>, factor),
                             (op::Number<As>, seed), (op::Number<As>, least));
  };

  enum class Clamp : u8 { none, relu };

  struct Settings {
    bool take_mean = true;
    int seed = 0;
    Clamp clamp = Clamp::none;
    static constexpr auto list =
        op::settings(op::setting("take_mean", &Settings::take_mean, "Divide by the count"),
                     op::setting("seed", &Settings::seed, "What is added").within(-9, 9),
                     op::setting("clamp", &Settings::clamp, "The last step").among("none relu"));

    [[nodiscard]] f32 factor(i64 count) const {
      return take_mean ? 1 / static_cast<f32>(count) : 1;
    }
    [[nodiscard]] f32 least() const { return clamp == Clamp::relu ? 0 : -1e30F; }
  };

  struct Sizes {
    int length = 0;
    int count = 2;
    bool total = false;
    static constexpr auto list =
        op::settings(op::setting("length", &Sizes::length, "Of each x").required(),
                     op::setting("count", &Sizes::count, "Of the x").within(1, 8),
                     op::setting("total", &Sizes::total, "Add to a total"));
  };

  struct Config {
    int threads = 64;
    static constexpr auto list = op::settings(op::setting("threads", &Config::threads));
  };

  using Problem = Operands<op::Forms>;

  static Operands<op::Views> example(const Sizes& sizes, const op::ExampleTypes&, const Settings&) {
    const TensorView vector{nullptr, DType::f32, {sizes.length}};
    Operands<op::Views> operands{.x = std::vector<TensorView>(sizes.count, vector)};
    if (sizes.total) {
      operands.total = vector;
    }
    return operands;
  }

  static Problem check(Operands<op::Views>& given, const Settings& settings) {
    if (given.x.empty()) {
      throw InputError("blend needs x0");
    }
    given.out.infer(DType::f32, given.x.front().extents());
    if (given.negated) {
      given.negated->infer(DType::f32, given.out.extents());
    }
    given.factor = settings.factor(std::ssize(given.x));
    given.seed = static_cast<f32>(settings.seed);
    given.least = settings.least();
    return op::forms_of(given);
  }

  static std::vector<Config> candidates(const Target&, const Problem&) { return {{64}, {32}}; }

  static void kernel(Scope& s, const Problem&, const Config& config,
                     const Operands<op::Staged>& staged) {
    const auto out = staged.out.as<f32, 1>();
    s.grid(1, config.threads);
    for (const auto i : s.range(s.thread_index(), out.extent(0), config.threads)) {
      Var<f32> sum = 0.0F;
      for (const auto& x : staged.x) {
        sum += x.as<f32, 1>()(i);
      }
      const auto value =
          max(sum * staged.factor.as<f32>() + staged.seed.as<f32>(), staged.least.as<f32>());
      out(i) = value;
      if (staged.negated) {
        staged.negated->as<f32, 1>()(i) = -value;
      }
      if (staged.total) {
        staged.total->as<f32, 1>()(i) += value;
      }
    }
  }

  static op::Reference reference(const Operands<op::Views>& on_host, const Settings& settings) {
    const auto row_of = [=](std::string_view output, const Extents&) {
      std::vector<op::Exact> row;
      for (i64 i = 0; i < on_host.out.size(); ++i) {
        const auto element = [&](const TensorView& view) {
          return f64{static_cast<const f32*>(view.data())[i]};
        };
        f64 sum = 0;
        for (const TensorView& x : on_host.x) {
          sum += element(x);
        }
        const f64 value = std::max<f64>(
            sum * settings.factor(std::ssize(on_host.x)) + settings.seed, settings.least());
        const f64 before = output == "total" ? element(*on_host.total) : 0;
        row.push_back({output == "negated" ? -value : before + value, 1e-5});
      }
      return row;
    };
    return {.row = row_of};
  }
};

}  // namespace

int main(int argc, char** argv) {
  return op::command(argc, argv, {&op::operation<Blend>()});
}
