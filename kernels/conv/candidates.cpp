// The configs that `conv2d` chooses among, and their names. The pipelined ones, and their order,
// come from the GEMM cost model that matmul uses.
module;
#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.conv;

import cubist.kernels.fused;
import cubist.kernels.gemm_model;
import :internal;

namespace cubist::conv {
namespace {

/// Whether a tensor of the epilogue differs both by pixel and by filter, as a residual does.
bool is_matrix(const TensorForm& form) {
  const auto varies = [&](int axis) { return form.extents[axis] > 1 && form.strides[axis] != 0; };
  const int last = form.extents.size() - 1;
  return varies(last) && (varies(1) || (last == 3 && (varies(0) || varies(2))));
}

int matrix_inputs(const Conv2dProblem& problem) {
  return static_cast<int>(std::ranges::count_if(epilogue_forms(problem), is_matrix));
}

/// Whether a product moves its output, and each tensor that differs by filter, in aligned vectors.
bool has_aligned_epilogue(const Conv2dProblem& problem) {
  const auto is_aligned = [](const TensorForm& form) {
    return form.extents.size() == 3 &&
           (form.strides[2] == 0 || (form.has_aligned_rows() && form.extents[2] % 8 == 0));
  };
  return is_aligned(problem.out) && std::ranges::all_of(epilogue_forms(problem), is_aligned);
}

/// None if most of each step would be padding.
void add_pipelined(const Target& target, const Conv2dProblem& problem,
                   std::vector<Conv2dConfig>& all) {
  if (2 * problem.channels() < slice_of(problem)) {
    return;
  }
  // A swapped tile would read a whole tensor of the epilogue element by element.
  const bool may_swap = matrix_inputs(problem) == 0;
  const auto is_allowed = [&](const PipelineConfig& config) {
    return (may_swap || !config.swapped) && broken_rule(target, problem, config) == nullptr;
  };
  const std::vector<PipelineConfig> configs =
      pipeline_candidates(target, detail::conv2d_gemm(problem), is_allowed);
  all.insert(all.end(), configs.begin(), configs.end());
}

std::vector<Stage> gathered_stages(const Conv2dProblem& problem) {
  const int slice = slice_of(problem);
  return {{.tile = {.m = 32, .n = 32, .k = slice}, .warp_rows = 4, .warp_columns = 2},
          {.tile = {.m = 32, .n = 32, .k = slice}, .warp_rows = 4, .warp_columns = 1},
          {.tile = {.m = 16, .n = 16, .k = slice}, .warp_rows = 4, .warp_columns = 1}};
}

/// The largest tile that the filters fill and that gives every SM a block, and then the others.
void add_gathered(const Target& target, const Conv2dProblem& problem,
                  std::vector<Conv2dConfig>& all) {
  std::vector<Stage> stages = gathered_stages(problem);
  std::ranges::stable_partition(stages, [&](const Stage& stage) {
    const int columns = stage_extent(stage, InputIdent::rhs);
    const i64 blocks = problem.groups * ceil_div(problem.filters(), columns) *
                       ceil_div(problem.pixels(), stage_extent(stage, InputIdent::lhs));
    return columns == 16 || (2 * problem.filters() > columns && blocks >= target.sm_count);
  });
  all.insert(all.end(), stages.begin(), stages.end());
}

/// A whole tensor in the epilogue needs the registers of one of the blocks.
void add_halo(const Conv2dProblem& problem, std::vector<Conv2dConfig>& all) {
  for (const int rows : {4, 2, 1}) {
    all.emplace_back(HaloConfig{.rows = rows, .blocks_per_sm = matrix_inputs(problem) > 0 ? 3 : 4});
  }
}

/// More pixels share more loads, as long as those fit in registers.
void add_direct(const Conv2dProblem& problem, std::vector<Conv2dConfig>& all) {
  constexpr int many = 7;
  const ConvWindow::Axis& across = problem.window.across;
  const bool loads_vectors = problem.filters() == problem.channels() && problem.channels() != 3;
  const auto loaded = [&](int pixels) { return i64{pixels - 1} * across.stride + across.reach(); };
  if (loads_vectors && loaded(many) < 16 && size_of(problem.x.dtype) == 2 &&
      across.outputs() >= many) {
    all.emplace_back(DirectConfig{.pixels = many});
  }

  // Without vector loads, each of a pixel's channels takes a register for each of eight filters.
  int few = 4;
  while (!loads_vectors && few > 1 && loaded(few) * problem.channels() > 20) {
    few /= 2;
  }
  all.emplace_back(DirectConfig{.pixels = few});
}

}  // namespace
}  // namespace cubist::conv

namespace cubist {

GemmDescription detail::conv2d_gemm(const Conv2dProblem& problem) {
  const int slice = conv::slice_of(problem);
  const int element_bytes = size_of(problem.x.dtype);
  const auto bytes_of = [](const TensorForm& form) {
    return static_cast<f64>(form.view().size_bytes());
  };
  const bool straddles_lines = conv::padded_channels(problem) * element_bytes % 128 != 0;
  const int matrices = conv::matrix_inputs(problem);
  const bool is_costly = fused::is_costly(problem.activation, problem.epilogue);
  const Activation ungated = is_costly ? Activation::gelu : problem.activation;
  return {
      .m = problem.pixels(),
      .n = problem.filters(),
      .k = problem.window.taps() * ceil_div(problem.channels(), slice) * slice,
      .batches = problem.groups,
      .stage = conv::stage_type(problem),
      .output = problem.out.dtype,
      .a = {.bytes = bytes_of(problem.x), .is_im2col = true, .straddles_lines = straddles_lines},
      .b = {.bytes = bytes_of(problem.weight), .straddles_lines = straddles_lines},
      .matrix_inputs = matrices,
      .vector_inputs = static_cast<int>(conv::epilogue_forms(problem).size()) - matrices,
      .activation = conv::halves_of(problem) > 1 ? Activation::swiglu : ungated,
      .is_aligned = conv::has_aligned_epilogue(problem)};
}

namespace library {

std::vector<Conv2dConfig> Conv2d::candidates(const Target& target, const Problem& problem) {
  std::vector<Config> all;
  if (problem.method == ConvMethod::halo) {
    conv::add_halo(problem, all);
  } else if (problem.method == ConvMethod::direct) {
    conv::add_direct(problem, all);
  } else {
    conv::add_pipelined(target, problem, all);
    conv::add_gathered(target, problem, all);
  }
  std::erase_if(all, [&](const Config& config) {
    return conv::broken_rule(target, problem, config) != nullptr;
  });
  return all;
}

f64 Conv2d::cost(const Target& target, const Problem& problem, const Config& config) {
  // The other kernels have no model. They tie with each other, and lose to any pipelined one.
  const auto* pipeline = std::get_if<PipelineConfig>(&config);
  return pipeline != nullptr && conv::broken_rule(target, problem, config) == nullptr
             ? pipeline_time(target, detail::conv2d_gemm(problem), *pipeline)
             : std::numeric_limits<f32>::max();
}

std::string Conv2d::describe(const Config& config) {
  if (const auto* stage = std::get_if<Stage>(&config)) {
    return detail::concat(stage_extent(*stage, InputIdent::lhs), "x",
                          stage_extent(*stage, InputIdent::rhs), " gathered");
  }
  if (const auto* halo = std::get_if<HaloConfig>(&config)) {
    return detail::concat("halo rows ", halo->rows, " per-sm ", halo->blocks_per_sm);
  }
  if (const auto* direct = std::get_if<DirectConfig>(&config)) {
    return detail::concat("direct pixels ", direct->pixels);
  }
  return cubist::describe(std::get<PipelineConfig>(config));
}

std::optional<Conv2dConfig> Conv2d::parse(const Target& /*target*/, const Problem& problem,
                                          const std::string& config_name) {
  std::istringstream words{config_name};
  std::string word;
  int first = 0;
  int second = 0;
  words >> word >> word >> first >> word >> second;
  std::vector<Config> readings{HaloConfig{first, second}, DirectConfig{first}};
  for (const Stage& stage : conv::gathered_stages(problem)) {
    readings.emplace_back(stage);
  }
  if (const auto found = std::ranges::find(readings, config_name, describe);
      found != readings.end()) {
    return *found;
  }
  return parse_pipeline_config(config_name);
}

}  // namespace library
}  // namespace cubist
