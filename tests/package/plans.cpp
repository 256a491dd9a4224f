// Programs with empty kernels, whose plans use all that a plan can say.
#include <string>
#include <utility>
#include <vector>

import cubist;
import cubist.ir;

namespace {

using namespace cubist;
using ir::ExpressionId;
using Kind = ir::ExpressionKind;

/// Each takes (x: rank 2 of bf16, n: i32, y: rank 2 of bf16, written, and in place with x).
struct Draft {
  explicit Draft(const Target& target) {
    program.target = target;
    program.plan.arguments = {
        {.name = "x", .type = DType::bf16, .rank = 2},
        {.name = "int */", .type = DType::i32, .is_tensor = false},
        {.name = "y", .type = DType::bf16, .rank = 2, .access = Access::out, .in_place_with = 0}};
  }

  ExpressionId add(const ir::Expression& expression) {
    program.plan.expressions.push_back(expression);
    return static_cast<ExpressionId>(program.plan.expressions.size() - 1);
  }

  ExpressionId constant(i64 value) { return add({.constant = value}); }
  ExpressionId n() { return add({.kind = Kind::scalar, .argument = 1}); }
  ExpressionId of_x(Kind kind, int axis = 0) { return add({.kind = kind, .axis = axis}); }
  ExpressionId apply(Kind kind, ExpressionId a, ExpressionId b) {
    return add({.kind = kind, .operands = {a, b}});
  }

  /// A kernel whose parameter is `value`.
  ir::Launch& launch(std::string name, ExpressionId blocks, ExpressionId value, int cluster = 1) {
    ir::Kernel& kernel = program.kernels.emplace_back();
    kernel = {.name = std::move(name), .block_size = 64, .cluster_size = cluster};
    kernel.parameters.push_back(kernel.add_value(DType::u32));
    kernel.shared_buffers.push_back({.bytes = 50'000});
    return program.plan.launches.emplace_back(ir::Launch{.blocks = blocks, .parameters = {value}});
  }

  ir::Program program;
};

ir::Program tiles(const Target& target) {
  Draft d(target);
  const ExpressionId pitch = d.apply(Kind::multiply, d.of_x(Kind::stride), d.constant(2));
  const std::vector extents{d.of_x(Kind::extent, 1), d.of_x(Kind::extent, 0)};
  ir::Launch& first = d.launch("tiles", d.add({.kind = Kind::sm_count}), d.n(), 2);
  first.dependent = true;
  first.tensor_maps = {{.name = "x",
                        .address = d.of_x(Kind::address),
                        .extents = extents,
                        .byte_strides = {pitch},
                        .box = {64, 8},
                        .element_strides = {1, 1},
                        .swizzle = SwizzleWidth::b128,
                        .l2_promotion_bytes = 256},
                       {.name = "windows",
                        .address = d.of_x(Kind::address),
                        .extents = {extents[0], extents[1], d.constant(1)},
                        .byte_strides = {pitch, d.constant(4096)},
                        .element_strides = {1, 2, 1},
                        .fills_nan = true,
                        .im2col = ir::Im2col{{-1}, {-2}, 8, 16}}};
  d.launch("merge", d.n(), d.add({.kind = Kind::workspace})).dependent = true;
  d.program.plan.scratch = {{.offset = d.constant(0), .bytes = d.constant(100)},
                            {.offset = d.constant(256), .bytes = d.n(), .zeroed = true}};
  return d.program;
}

ir::Program at_most(const Target& target, i64 limit) {
  Draft d(target);
  d.program.plan.checks.push_back({d.apply(Kind::less_equal, d.n(), d.constant(limit)),
                                   "n is {}, over {} \"%s\" */ ?\?/\n",
                                   {d.n(), d.constant(limit)}});
  d.launch(detail::concat("to_", limit, "_", name_of(target)), d.constant(1),
           d.apply(Kind::divide, d.constant(-100), d.n()));
  return d.program;
}

ir::Program with_shared(const Target& target, int bytes) {
  Draft d(target);
  d.launch(detail::concat("shared_", bytes), d.constant(1), d.n());
  d.program.kernels.back().shared_buffers[0].bytes = bytes;
  return d.program;
}

/// It promises two blocks on an SM, where its shared memory allows one.
ir::Program persistent(const Target& target, int cluster) {
  Draft d(target);
  const ExpressionId clusters = d.add({.kind = Kind::resident_clusters});
  d.launch("persistent", d.apply(Kind::multiply, clusters, d.constant(cluster)), d.n(), cluster);
  d.program.kernels.back().shared_buffers[0].bytes = 150'000;
  d.program.kernels.back().blocks_per_sm = 2;
  return d.program;
}

/// Its one parameter is 100 / n, or -1 if n is 0, once the cube of x's rows has passed a check.
ir::Program guarded(const Target& target) {
  Draft d(target);
  const ExpressionId rows = d.of_x(Kind::extent);
  const ExpressionId cube = d.apply(Kind::multiply, d.apply(Kind::multiply, rows, rows), rows);
  d.program.plan.checks.push_back({d.apply(Kind::less_equal, cube, d.constant(1000)), "too tall"});
  const ExpressionId is_zero = d.apply(Kind::equal, d.n(), d.constant(0));
  const ExpressionId rest = d.apply(Kind::remainder, d.constant(100), d.n());
  d.program.plan.checks.push_back(
      {d.apply(Kind::max, d.apply(Kind::equal, rest, d.constant(0)), is_zero), "no divisor"});
  const ExpressionId share = d.apply(Kind::multiply, d.apply(Kind::divide, d.constant(100), d.n()),
                                     d.apply(Kind::subtract, d.constant(1), is_zero));
  d.launch("guarded", d.constant(1), d.apply(Kind::subtract, share, is_zero));
  return d.program;
}

}  // namespace

void cubist_exports(Exports& exports) {
  if (exports.target().has(Feature::tma)) {
    exports.add("tiles", tiles(exports.target()));
    exports.add("in_blocks", persistent(exports.target(), 1));
    exports.add("in_threes", persistent(exports.target(), 3));
    exports.add("guarded", guarded(exports.target()));
  }
  if (exports.target() == sm_80) {
    exports.add("roomy", with_shared(sm_80, 150'000));
    exports.add("roomy_or_not", with_shared(sm_80, 150'000));
    exports.add("roomy_or_not", with_shared(sm_80, 90'000));
  }
  exports.add("either", at_most(exports.target(), 10));
  exports.add("either", at_most(exports.target(), 20));
}
