// The source as a person reads it, and users' text in it.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <string>
#include <vector>

import cubist.testing.sketch;

namespace {

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;
using ir::Opcode;

/// The statements of the only kernel.
std::string body_of(const Sketch& s) {
  const std::string text = cuda::emit_cuda(s.program).text;
  const auto start = text.find("{\n", text.find("void sketch_kernel")) + 1;
  return text.substr(start, text.size() - start - 2);
}

}  // namespace

TEST_CASE("values used once are inlined, and the others named in order of appearance") {
  Sketch s(sm_80);
  const Value a = s.parameter(DType::i32, "a");
  s.location = s.program.locations.add({.file = "/src/scale.cpp", .line = 7});
  const Value sum = s.compute(Opcode::multiply, {s.plus(a, -3), a});
  const Value half = s.compute(Opcode::divide, {sum, s.index(2)});
  const Value row = s.named(s.compute(Opcode::subtract, {half, s.plus(half, 1)}), "Row #");
  s.location = s.program.locations.add({.file = "/src/scale.cpp", .line = 8});
  s.keep(s.compute(Opcode::bit_and, {s.compute(Opcode::shift_left, {row, s.index(2)}), sum}));
  CHECK(body_of(s) == R"(
  const u32 v0 = (a - 3) * a;  // scale.cpp:7
  const u32 v1 = u32(i32(v0) / 2);
  const u32 row = v1 - (v1 + 1);
  store_global_u32(out + 0, (row << 2) & v0);  // scale.cpp:8
)");
}

TEST_CASE("a read is not inlined past what could change it, nor into a loop") {
  Sketch s(sm_80);
  const auto x = s.variable("x", DType::u32);
  s.write(x, s.word(1));
  const Value old = s.plus(s.read(x), 5);
  const Value loaded = s.unknown(DType::u32);
  s.write(x, s.plus(s.read(x), 2));
  s.keep(old);
  s.keep(loaded);
  const Value stop = s.read(x);
  const Value step = s.plus(s.read(x), 1);
  s.for_loop({s.word(0), stop, s.word(1)}, [&](Value) { s.write(x, step); });
  CHECK(body_of(s) == R"(
  u32 x = 1;
  const u32 v0 = x;
  const u32 v1 = load_global_u32(out + 0);
  x = x + 2;
  store_global_u32(out + 16, v0 + 5);
  store_global_u32(out + 32, v1);
  const u32 v2 = x + 1;
  const u32 v3 = x;
  #pragma unroll 1
  for (u32 i0 = 0; i0 < v3; ++i0) {
    x = v2;
  }
)");
}

TEST_CASE("an array that starts as zeros is declared so in one line") {
  Sketch s(sm_80);
  const auto zeros = s.zeros("zeros", DType::f32, 3);
  s.write(zeros, s.constant(DType::f32, to_bits(-0.0F)), 2);
  CHECK(body_of(s) == "\n  f32 zeros[3] = {};\n  zeros[2] = -0.0f;\n");
}

TEST_CASE("a counter is guarded exactly where it could wrap") {
  const auto loop_to = [](DType type, i64 stop, i64 step) {
    Sketch s(sm_80);
    s.for_loop({s.integer(type, 0), s.integer(type, stop), s.integer(type, step)}, [](Value) {});
    return body_of(s);
  };
  CHECK_THAT(loop_to(DType::u8, 255, 1), ContainsSubstring("++i0"));
  CHECK_THAT(loop_to(DType::u8, 252, 4), ContainsSubstring("i0 += 4"));
  CHECK_THAT(loop_to(DType::u8, 253, 4), ContainsSubstring("i0 = advance_u8(i0, 4, 253)"));
  CHECK_THAT(loop_to(DType::i8, 125, 4), ContainsSubstring("i0 = advance_i8(i0, 4, 125)"));
}

TEST_CASE("float literals keep their bits") {
  Sketch s(sm_80);
  // 1e-40, -0, an infinity, a signalling NaN, the largest float, and the one float whose shortest
  // decimal rounds differently through a double.
  const std::vector<std::string> patterns{"000116C2", "80000000", "FF800000",
                                          "7F800001", "7F7FFFFF", "15AE43FD"};
  for (const std::string& pattern : patterns) {
    s.keep(s.constant(DType::f32, std::stoul(pattern, nullptr, 16)));
  }
  for (const Build& build : build_with_both(s.program)) {
    for (const std::string& pattern : patterns) {
      INFO(build.compiler << '\n' << build.ptx);
      const auto as_integer = static_cast<i32>(std::stoul(pattern, nullptr, 16));
      CHECK_THAT(build.ptx, ContainsSubstring("0f" + pattern) ||
                                ContainsSubstring(detail::concat(' ', as_integer, ';')));
    }
  }
}

TEST_CASE("a chain of 100,000 values is printed in lines of bounded length") {
  Sketch s(sm_80);
  Value value = s.parameter(DType::u32);
  for (int i = 0; i < 100'000; ++i) {
    value = s.plus(value, 1);
  }
  s.keep(value);
  const std::string body = body_of(s);
  CHECK(occurrences(body, "+ 1") == 100'000);
  CHECK(body.size() / occurrences(body, "\n") < 100);
}

TEST_CASE("names, paths and messages stay text") {
  Sketch s(sm_90a);
  const std::string hostile = "*/ \"); }\n#error $T %s %n ?\?/ \xff \\";
  s.program.name = hostile;
  s.kernel().name = hostile;
  s.location = s.program.locations.add({.file = hostile, .line = 1});
  for (const std::string name : {hostile.c_str(), "int", "NULL", "__global__", "9", "", "v0", "u32",
                                 "check", "store_global_u32", "thread_index", "linux", "out"}) {
    s.keep(s.parameter(DType::u32, name));
    s.keep(s.named(s.make(Opcode::thread_index, DType::i32), name));
    s.keep(s.read(s.variable(name, DType::f32)));
    s.keep(s.shared(name, 16));
    s.add(Opcode::tensor_map_prefetch, {}, ir::TensorCopy{s.tensor_map(name, 1)});
    s.add(Opcode::assertion, {s.unknown(DType::boolean)}, ir::Text{name});
    const auto table = static_cast<ir::TableId>(s.kernel().tables.size());
    s.kernel().tables.push_back({.name = name, .elements = {1, 2}});
    s.keep(s.make(Opcode::read_table, DType::i32, {s.unknown(DType::i32)}, table));
  }
  s.add(Opcode::print, {s.index(1)}, ir::Text{hostile + "{}"});
  s.add(Opcode::inline_ptx, {}, ir::InlinePtx{"// \"); } %text \\ text\n"});
  CHECK_THAT(cuda::emit_cuda(s.program).text,
             ContainsSubstring(R"(printf("*/ \"); }\n#error $T %%s %%n ?\?/ \377 \\%d\n")"));
  for (const Build& build : build_with_both(s.program)) {
    INFO(build.compiler << '\n' << build.log);
    CHECK_THAT(build.ptx, ContainsSubstring("// \"); } %text \\ text"));
    CHECK(occurrences(build.log, "warning") == 0);
  }
}
