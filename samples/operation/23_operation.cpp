// Lesson 23: an operation of your own.
//
// quantise.cppm describes it once. From that follow a call for any row count, warming, tuning, a
// graph node, a C function (exports.cpp) and a command: give this program arguments, such as
// `run quantise --rows 100 --cols 256`, and it is `cubist` for this operation.
#include <cstdio>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "shipped_quantise.h"

import cubist.dispatch;
import cubist.reference;
import cubist.command;
import cubist.kernels.lowering;
import samples.lesson;
import samples.quantise;

using namespace cubist;
using samples::Quantise;

int main(int argc, char** argv) {
  if (argc > 1) {
    return op::command(argc, argv, {&op::operation<Quantise>()});
  }
  samples::Lesson lesson{"Lesson 23: an operation of your own", sm_89};
  const Device& device = lesson.device;
  constexpr i64 most = 200;
  constexpr i64 width = 256;
  const Tensor x = device.upload(reference::random_normal(DType::bf16, {most, width}, 1));
  const Tensor codes = lesson.output(DType::e4m3, {most, width});
  const Tensor scales = lesson.output(DType::f32, {most});
  const auto first = [&](i64 rows) -> Quantise::Operands<op::Views> {
    return {x.slice(0, 0, rows), codes.slice(0, 0, rows), scales.slice(0, 0, rows)};
  };

  // The description's reference checks both outputs.
  const auto check = [&](const std::string& what, const Quantise::Operands<op::Views>& operands) {
    const NamedTensors on_host{{"x", lesson.on_host(operands.x)},
                               {"codes", lesson.on_host(operands.codes)},
                               {"scales", lesson.on_host(operands.scales)}};
    for (const auto& [output, comparison] : op::call<Quantise>(operands).compare(on_host)) {
      lesson.expect(comparison, what + ": " + output);
    }
  };

  // The call. `warm` compiles ahead what a range of calls will need, and runs none of them: a
  // kernel for one row and a kernel for more. From the second run on, the tuning below may add one
  // for its shape and one for that shape's size class.
  const auto call = [&](i64 rows) { op::run<Quantise>(device, first(rows)); };
  const i64 kernels = op::warm(1, most, call);
  lesson.expect(kernels <= 4, std::to_string(kernels) + " kernels serve every row count");
  const i64 loads = op::cache_statistics().loads;
  for (const i64 rows : {1, 7, 130}) {
    call(rows);
    check(std::to_string(rows) + " rows", first(rows));
  }
  lesson.expect(op::cache_statistics().loads == loads, "no call compiled anything");

  // Tuning. That very shape then gets a kernel of its own, in the winner's config.
  const auto tuned = op::call<Quantise>(first(64));
  const TableEntry entry = tuned.tune(device);
  std::fputs(describe(entry).c_str(), stdout);
  const op::Pick pick = tuned.pick(device);
  lesson.expect(pick.is_tuned && pick.config == entry.winner()->name, "64 rows run " + pick.config);

  // A graph node, with operands and settings by name.
  Graph graph;
  const NodeId input = graph.input("x", DType::bf16, {most, width});
  for (const auto& [name, node] : graph.call(op::operation<Quantise>(), {{"x", input}})) {
    graph.output(name, node);
  }
  Executor executor{device, LibraryLowering{device}.lower(graph), NamedTensors{}};
  executor.run({{"x", x}});
  check("in a graph", {x, executor.output("codes"), executor.output("scales")});

  // The C function, which the build compiled. Its arguments are the operands, in their order.
  std::fputs(shipped_quantise_signature(), stdout);
  if (!device.is_simulator()) {
    const cubist_status status = quantise(
        cubist_matrix(x.data(), most, width), cubist_matrix(codes.data(), most, width),
        cubist_vector(scales.data(), most), Quantise::Settings{}.least_max, nullptr, 0, nullptr);
    lesson.expect(status == CUBIST_OK, std::string("C's call ") + shipped_quantise_last_error());
    check("from C", first(most));
  }
  return lesson.status();
}
