// Lesson 3: shared memory and bank conflicts.
//
// A transpose cannot both read and write global memory along rows, unless it turns each tile round
// in shared memory. That has 32 banks of 4 bytes, and lanes that want different words of one bank
// take turns. The simulator counts the turns, line by line.
//
// Given a file's name, this also draws the banks of its three layouts there, as SVG.
#include <cstdio>
#include <fstream>
#include <string>
#include <vector>

import cubist.reference;
import cubist;
import cubist.inspect;
import samples.lesson;

using namespace cubist;

namespace {

constexpr int side = 32;
constexpr int warps = 8;

// A layout maps (row, column) to an offset, for host integers and staged ones alike.
void transpose(Scope& s, In<f32, 2> x, SwizzledLayout layout, Out<f32, 2> y) {
  s.grid({ceil_div(x.extent(1), side), ceil_div(x.extent(0), side)}, warps * warp_size);
  const auto top = s.block_index(1) * side;
  const auto left = s.block_index(0) * side;
  const auto lane = s.lane();
  const auto tile = s.shared<f32>("tile", layout.layout.span());

  for (const auto row : s.range(s.warp(), side, warps)) {
    tile(layout(row, lane)) = x.load_or({top + row, left + lane}, 0);
  }
  s.sync_block();
  for (const auto column : s.range(s.warp(), side, warps)) {
    const auto value = tile(layout(lane, column));  // a warp's lanes go down a column
    y.store_if({left + column, top + lane}, value);
  }
}

// A column's elements are 32 words apart, and so all in one bank.
constexpr SwizzledLayout plain{.layout = Layout::row_major(side, side)};

// A spare word after each row moves the next row on by one bank.
constexpr SwizzledLayout padded{.layout = {.rows = {{side, side + 1}}, .columns = {{side, 1}}}};

// XORing the row into the column does as well, and wastes nothing. TMA and wgmma use this idea.
constexpr SwizzledLayout swizzled = compose(Swizzle{.bits = 5, .shift = 5}, plain.layout);

/// Runs one tile on the simulator, whatever the lesson's device, and prints its counts.
i64 conflicts_of(const SwizzledLayout& layout) {
  const Tensor x = reference::random_normal(DType::f32, {side, side}, 1);
  const Tensor y = Device::simulator().allocate(DType::f32, {side, side});
  const Program program = expand(sm_90a, transpose, x, layout, y);
  const Verdict verdict = simulate(program, {}, x, y);
  std::puts(describe(verdict.lines).c_str());

  i64 conflicts = 0;
  for (const LineCounts& line : verdict.lines) {
    conflicts += line.bank_conflicts;
  }
  return conflicts;
}

void try_layout(samples::Lesson& lesson, const std::string& name, const SwizzledLayout& layout,
                int expected_conflicts) {
  std::printf("\n---- %s ----\n", name.c_str());
  lesson.expect(conflicts_of(layout) == expected_conflicts,
                std::to_string(expected_conflicts) + " extra passes for a tile");

  const Extents extents{lesson.size(70, 4096), lesson.size(100, 4096)};
  const Tensor host = reference::random_normal(DType::f32, extents, 2);
  const Tensor x = lesson.device.upload(host);
  const Tensor y = lesson.output(DType::f32, x.transposed().extents());
  const Executable kernel = compile(lesson.device, transpose, x, layout, y);
  kernel(x, y);
  lesson.expect(reference::values_of(lesson.on_host(y)) == reference::values_of(host.transposed()),
                "the transpose");
  lesson.time(2.0 * static_cast<f64>(x.size_bytes()), "TB/s",
              [&](Stream stream) { kernel.launch({.stream = stream}, x, y); });
}

}  // namespace

int main(int argc, char** argv) {
  samples::Lesson lesson{"Lesson 3: shared memory and bank conflicts"};
  try_layout(lesson, "plain", plain, side * (warp_size - 1));
  try_layout(lesson, "padded", padded, 0);
  try_layout(lesson, "swizzled", swizzled, 0);

  if (argc > 1) {
    Drawing drawing;
    drawing.add_banks("plain", plain, sizeof(f32), 4);
    drawing.add_banks("padded", padded, sizeof(f32), 4);
    drawing.add_banks("swizzled", swizzled, sizeof(f32), 4);
    std::ofstream file(argv[1]);
    lesson.expect((file << drawing.svg()).flush().good(), std::string("writing ") + argv[1]);
  }
  return lesson.status();
}
