// Decides which candidates are right.
module;
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.dispatch:checker;

import cubist.runtime;
import :judge;
import :scratch;

namespace cubist {

void drop(Score& score, Standing standing, std::string reason) {
  score = {
      .name = score.name, .standing = standing, .reason = std::move(reason), .code = score.code};
}

std::string spelt(const Output& output, const Mismatch& mismatch, const std::string& authority) {
  std::array<char, 64> found{};
  std::array<char, 64> expected{};
  std::snprintf(found.data(), found.size(), "%.9g", mismatch.found);
  std::snprintf(expected.data(), expected.size(), "%.9g", mismatch.expected);
  return detail::concat("element ", mismatch.element, " of '", output.name, "' is ", found.data(),
                        ", and ", authority, " gives ", expected.data());
}

/// A candidate must write all of each output and nothing else, agree with the reference if there
/// is one, and be in the largest group of candidates that agree with each other.
class Checker {
 public:
  Checker(Device device, Stream stream, const Scratch& scratch, const TuningOptions& options)
      : device_(std::move(device)),
        stream_(stream),
        scratch_(scratch),
        tolerance_(options.tolerance),
        copy_(scratch.upload()) {
    if (options.reference) {
      exact_ = options.reference(scratch.on_host());
      check_reference();
    }
  }

  /// It also sets a first time, which is all that the simulator gets. `score` must last to `vote`.
  void check(const Executable& kernel, Score& score) {
    std::vector<Output> outputs = run(kernel, poison, score);
    std::string problem = stray_or_missing_write(kernel, outputs);
    if (problem.empty()) {
      problem = compare_with_reference(outputs, score);
    }
    if (!problem.empty()) {
      drop(score, Standing::wrong, problem);
      return;
    }
    const auto agreeing = std::ranges::find_if(
        groups_, [&](const Group& group) { return disagreement(outputs, group).empty(); });
    Group& group =
        agreeing == groups_.end() ? groups_.emplace_back(Group{std::move(outputs)}) : *agreeing;
    group.members.push_back(&score);
  }

  /// A tie goes to the group with the earliest candidate.
  void vote() {
    const auto largest = std::ranges::max_element(
        groups_, {}, [](const Group& group) { return group.members.size(); });
    for (const Group& group : groups_) {
      if (&group != &*largest) {
        const std::string problem = disagreement(group.outputs, *largest);
        for (Score* score : group.members) {
          drop(*score, Standing::wrong,
               problem.empty() ? "it agrees with too few of the others" : problem);
        }
      }
    }
  }

 private:
  struct Group {
    std::vector<Output> outputs;  ///< of its first member
    std::vector<Score*> members;
  };

  [[nodiscard]] f64 tolerance_for(const Output& output) const {
    return tolerance_.value_or(default_tolerance(output.dtype));
  }

  void check_reference() const {
    const std::vector<Output> outputs = scratch_.download(copy_, stream_);
    for (const ExactValue& exact : exact_) {
      const Output* output = output_of(outputs, exact.argument);
      if (output == nullptr || exact.element < 0 || exact.element >= output->size()) {
        throw InputError(detail::concat("the reference gives element ", exact.element,
                                        " of argument ", exact.argument,
                                        ", which no candidate writes"));
      }
    }
  }

  static const Output* output_of(const std::vector<Output>& outputs, int argument) {
    const auto found = std::ranges::find_if(outputs, [&](const Output& output) {
      return std::ranges::count(output.arguments, argument);
    });
    return found == outputs.end() ? nullptr : &*found;
  }

  std::vector<Output> run(const Executable& kernel, u8 filler, Score& score) {
    scratch_.reset(copy_, kernel.program(), filler, stream_);
    const Tensor workspace = device_.allocate(DType::u8, {kernel.workspace_bytes(copy_.arguments)});
    device_.fill_bytes(workspace, poison, stream_);
    score.us = device_.time(stream_, [&] {
      kernel.launch({.stream = stream_, .workspace = workspace}, copy_.arguments);
    });
    return scratch_.download(copy_, stream_);
  }

  /// The poison may be a true result, such as -1; so an element must also keep a second filler.
  std::string stray_or_missing_write(const Executable& kernel, const std::vector<Output>& outputs) {
    constexpr u8 other_filler = 0x5A;
    std::vector<Output> again;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const Output& output = outputs[i];
      if (output.has_strays) {
        return detail::concat("it writes beside the elements of '", output.name, "'");
      }
      auto element = only_writes(kernel.program(), output.arguments) ? first_filled(output, poison)
                                                                     : std::nullopt;
      if (element && again.empty()) {
        Score ignored;
        again = run(kernel, other_filler, ignored);
      }
      for (; element; element = first_filled(output, poison, *element + 1)) {
        if (is_filled(again[i], other_filler, *element)) {
          return detail::concat("it never writes element ", *element, " of '", output.name, "'");
        }
      }
    }
    return {};
  }

  std::string compare_with_reference(const std::vector<Output>& outputs, Score& score) const {
    f64 error_squares = 0;
    f64 exact_squares = 0;
    for (const Output& output : outputs) {
      std::vector<Mismatch> pairs;
      f64 squares = 0;
      for (const ExactValue& exact : exact_) {
        if (std::ranges::count(output.arguments, exact.argument) != 0) {
          pairs.push_back({exact.element, output.at(exact.element), exact.value});
          squares += std::isfinite(exact.value) ? exact.value * exact.value : 0;
        }
      }
      const f64 typical_size = std::sqrt(squares / std::max(static_cast<f64>(pairs.size()), 1.0));
      for (const Mismatch& pair : pairs) {
        if (!is_near(output.dtype, pair.found, pair.expected, typical_size,
                     tolerance_for(output))) {
          return spelt(output, pair, "the reference");
        }
        const f64 difference = pair.found - pair.expected;
        error_squares += std::isfinite(difference) ? difference * difference : 0;
      }
      exact_squares += squares;
    }
    const f64 error = std::sqrt(error_squares / exact_squares);
    score.error = std::isfinite(error) ? error : 0;
    return {};
  }

  [[nodiscard]] std::string disagreement(const std::vector<Output>& outputs,
                                         const Group& group) const {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (const auto off =
              first_mismatch(outputs[i], group.outputs[i], tolerance_for(outputs[i]))) {
        return spelt(outputs[i], *off, detail::concat("'", group.members.front()->name, "'"));
      }
    }
    return {};
  }

  Device device_;
  Stream stream_;
  const Scratch& scratch_;
  std::optional<f64> tolerance_;
  Copy copy_;
  std::vector<ExactValue> exact_;
  std::vector<Group> groups_;
};

}  // namespace cubist
