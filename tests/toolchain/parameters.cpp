// What a graph's parameters become when a checkpoint holds them in another form.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

import cubist.kernels.lowering;
import cubist.reference;
import cubist.safetensors;
import cubist.testing;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;
using reference::values_of;

namespace {

using Numbers = std::vector<f64>;

Tensor tensor_of(DType dtype, const Extents& extents, const Numbers& numbers) {
  Tensor tensor = Device::simulator().allocate(dtype, extents);
  for (i64 i = 0; i < tensor.size(); ++i) {
    const u64 bits = encode(dtype, numbers[i % numbers.size()]);
    std::memcpy(static_cast<std::byte*>(tensor.data()) + i * size_of(dtype), &bits, size_of(dtype));
  }
  return tensor;
}

Numbers output_of(const Graph& graph, const ParameterSource& source, const Extents& extents) {
  const Device device = testing::test_device();
  Executor executor{device, LibraryLowering{device}.lower(graph), source};
  const Tensor ones = tensor_of(DType::f32, extents, {1});
  const Tensor x = device.upload(ones);
  executor.run({{"x", x}});
  const Tensor y = Device::simulator().allocate(DType::f32, extents);
  device.download(executor.output("y"), y);
  return values_of(y);
}

/// The product of a graph's parameters of these names, as it loads them.
Numbers loaded(const ParameterSource& source,
               const std::vector<std::string>& names = {"l.weight"}) {
  const Extents extents = source.layout(names.front())->extents();
  Graph graph;
  const auto shape_of = [](const Extents& all) { return GraphShape(all.begin(), all.end()); };
  NodeId product = graph.input("x", DType::f32, shape_of(extents));
  for (const std::string& name : names) {
    const NodeId factor =
        graph.parameter(name, DType::f32, shape_of(source.layout(name)->extents()));
    product = graph.apply(ops::multiply, {product, factor});
  }
  graph.output("y", product);
  return output_of(graph, source, extents);
}

}  // namespace

TEST_CASE("a quantised weight is scaled for the tensor, for each row or for each group") {
  const DType dtype = GENERATE(DType::e4m3, DType::e5m2, DType::i8);
  const std::string name = GENERATE("l.weight_scale", "l.weight_scale_inv", "l.scale_weight");
  const Tensor codes = tensor_of(dtype, {2, 4}, {1, 2, 3, -4});
  const Tensor unrelated = tensor_of(DType::f32, {}, {100});
  const auto scaled_by = [&](const Extents& extents) {
    const Tensor scales = tensor_of(DType::bf16, extents, {0.5, 2, 4, 8});
    return loaded(NamedTensors{{"l.weight", codes}, {name, scales}, {"l.input_scale", unrelated}});
  };
  CHECK(scaled_by({}) == Numbers{0.5, 1, 1.5, -2, 0.5, 1, 1.5, -2});
  CHECK(scaled_by({2}) == Numbers{0.5, 1, 1.5, -2, 2, 4, 6, -8});
  CHECK(scaled_by({2, 1}) == scaled_by({2}));
  CHECK(scaled_by({1, 4}) == Numbers{0.5, 4, 12, -32, 0.5, 4, 12, -32});
  CHECK(scaled_by({2, 2}) == Numbers{0.5, 1, 6, -8, 4, 8, 24, -32});
}

TEST_CASE("blocks of 128 may end short, and their scales may be in another shard") {
  const testing::ScratchFolder folder;
  const Tensor codes = tensor_of(DType::e4m3, {192, 130}, {448});
  const Tensor scales = tensor_of(DType::f32, {2, 2}, {1, 2, 3, 4});
  write_safetensors(folder.file("1.safetensors"), {{"l.weight", codes}});
  write_safetensors(folder.file("2.safetensors"), {{"l.weight_scale_inv", scales}});
  Numbers expected;
  for (int i = 0; i < 192 * 130; ++i) {
    expected.push_back(448 * (1 + (i / 130 < 128 ? 0 : 2) + (i % 130 < 128 ? 0 : 1)));
  }
  CHECK((loaded(SafetensorsFile(folder.path())) == expected));
}

TEST_CASE("a zero point is subtracted, and no scale is applied twice or to a wide weight") {
  const Tensor bytes = tensor_of(DType::u8, {2}, {130, 0});
  const Tensor zero = tensor_of(DType::u8, {1}, {128});
  const Tensor codes = tensor_of(DType::e4m3, {2}, {4, 8});
  const Tensor wide = tensor_of(DType::bf16, {2}, {4, 8});
  const Tensor half = tensor_of(DType::f32, {1}, {0.5});
  CHECK(loaded(NamedTensors{
            {"l.weight", bytes}, {"l.weight_scale", half}, {"l.weight_zero_point", zero}}) ==
        Numbers{1, -64});
  CHECK(loaded(NamedTensors{{"l.weight", codes}, {"l.weight_scale", half}},
               {"l.weight", "l.weight_scale"}) == Numbers{2, 4});
  CHECK(loaded(NamedTensors{{"l.weight", wide}, {"l.weight_scale", half}}) == Numbers{4, 8});
  CHECK(loaded(NamedTensors{{"l.weight", codes}}) == Numbers{4, 8});
}

TEST_CASE("scales that cannot be applied are refused by name") {
  const Tensor codes = tensor_of(DType::e4m3, {4, 96}, {1});
  const auto check_refused = [&](const std::string& name, DType dtype, const Extents& extents) {
    const Tensor other = tensor_of(dtype, extents, {1});
    CHECK_THROWS_WITH(loaded(NamedTensors{{"l.weight", codes}, {name, other}}),
                      ContainsSubstring("'l.weight'") && ContainsSubstring("'" + name + "'"));
  };
  check_refused("l.SCB", DType::f32, {4});
  check_refused("l.weight._scale", DType::f32, {1});
  check_refused("l.weight_scale_2", DType::f32, {1});
  check_refused("l.weight_scale", DType::u8, {4, 3});
  check_refused("l.weight_scale", DType::f32, {3});
  check_refused("l.weight_scale", DType::f32, {4, 2});  // blocks of 48, or of 64
  check_refused("other.weight_scale", DType::f32, {1});
}

TEST_CASE("a number is converted exactly, or rounded, or else refused") {
  const Device host = Device::simulator();
  const auto load_as = [&](const Tensor& tensor, DType dtype) {
    Graph graph;
    graph.output("y", graph.parameter("p", dtype, {1}));
    return Executor{host, LibraryLowering{host}.lower(graph), NamedTensors{{"p", tensor}}};
  };
  const auto fits = [&](f64 number, DType from, DType to) {
    const Tensor tensor = tensor_of(from, {1}, {number});
    try {
      load_as(tensor, to);
      return true;
    } catch (const InputError& error) {
      CHECK_THAT(error.what(), ContainsSubstring("'p' holds"));
      return false;
    }
  };
  CHECK(fits(65519, DType::f32, DType::f16));
  CHECK(fits(-infinity, DType::f32, DType::f16));
  CHECK(fits(460, DType::f32, DType::e4m3));
  CHECK_FALSE(fits(65520, DType::f32, DType::f16));
  CHECK_FALSE(fits(500, DType::f32, DType::e4m3));
  CHECK_FALSE(fits(infinity, DType::f32, DType::e4m3));
  CHECK_FALSE(fits(0x1p31, DType::i64, DType::i32));
  CHECK_FALSE(fits(0x1p63, DType::u64, DType::i64));
  constexpr i64 odd = (i64{1} << 53) + 1;
  const Tensor large = host.upload(std::vector{odd});
  const Executor executor = load_as(large, DType::u64);
  CHECK(host.download<u64>(executor.output("y")).front() == odd);
}

TEST_CASE("codes are refused while a scale of an unknown name goes unused") {
  const auto [weight, scale] =
      GENERATE(table<std::string, std::string>({{"l.kernel", "l.scale"},
                                                {"fc1_weight", "fc1_scale"},
                                                {"e.w13_weight", "e.w13_scale"},
                                                {"l/weight", "l/Scale"},
                                                {"l.weight", "scales.l.weight"}}));
  const Tensor codes = tensor_of(DType::e4m3, {2}, {4, 8});
  const Tensor half = tensor_of(DType::f32, {1}, {0.5});
  const NamedTensors both{{weight, codes}, {scale, half}};
  CHECK_THROWS_WITH(loaded(both, {weight}), ContainsSubstring("nothing uses '" + scale + "'"));
  CHECK(loaded(both, {weight, scale}) == Numbers{2, 4});
  CHECK(loaded(NamedTensors{{weight, codes}, {weight + "_scale", half}}, {weight}) ==
        Numbers{2, 4});
}

TEST_CASE("a parameter may lose its smallest numbers to its new type, but not all") {
  const auto load_as = [](DType dtype, const Numbers& numbers) {
    Graph graph;
    const NodeId wide = graph.apply(ops::Cast{DType::f32}, {graph.parameter("p", dtype, {2})});
    graph.output("y", graph.apply(ops::multiply, {graph.input("x", DType::f32, {2}), wide}));
    const Tensor stored = tensor_of(DType::f32, {2}, numbers);
    return output_of(graph, NamedTensors{{"p", stored}}, {2});
  };
  const auto underflows = ContainsSubstring("'p' holds no number above");
  CHECK_THROWS_WITH(load_as(DType::e4m3, {1e-4, -9e-4}), underflows);
  CHECK_THROWS_WITH(load_as(DType::f16, {1e-10, 0}), underflows);
  CHECK(load_as(DType::f16, {1e-10, 0.5}) == Numbers{0, 0.5});
  CHECK(load_as(DType::e4m3, {0, 0}) == Numbers{0, 0});
}
