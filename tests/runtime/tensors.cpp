#include <dlpack/dlpack.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdint>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

import cubist.dlpack;
import cubist.testing;

namespace {

using namespace cubist;

auto says(const std::string& part) {
  return Catch::Matchers::MessageMatches(Catch::Matchers::ContainsSubstring(part));
}

std::vector<i32> counting(i64 count) {
  std::vector<i32> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

/// Where each element of a view of i32 lies in `whole`, by the definition of strides.
std::vector<i32> positions(const TensorView& view, const TensorView& whole) {
  std::vector<i32> found;
  for (i64 flat = 0; flat < view.size(); ++flat) {
    i64 position = static_cast<i32*>(view.data()) - static_cast<i32*>(whole.data());
    i64 rest = flat;
    for (int axis = view.rank() - 1; axis >= 0; --axis) {
      position += rest % view.extent(axis) * view.stride(axis);
      rest /= view.extent(axis);
    }
    found.push_back(static_cast<i32>(position));
  }
  return found;
}

/// Any strides at all: padded, permuted, broadcast or overlapping. It reaches under 1024 elements.
TensorView random_view(const TensorView& whole, std::mt19937& random) {
  Extents extents;
  Extents strides;
  for (auto axes = random() % 5; axes > 0; --axes) {
    extents.push_back(static_cast<i64>(1 + (random() % 4)));
    strides.push_back(std::vector{0, 1, 1, 2, 3, 4, 6, 8, 12, 24, 50}.at(random() % 11));
  }
  return {whole.slice(0, static_cast<i64>(random() % 9), 1).data(), DType::i32, extents, strides};
}

}  // namespace

TEST_CASE("views pick the elements that they name") {
  const Device device = testing::test_device();
  const Tensor x = device.upload(counting(24), {2, 3, 4});
  const auto elements = [&](const TensorView& view) { return device.download<i32>(view); };
  CHECK(x.describe() == "i32[2, 3, 4]");
  CHECK(x.strides() == Extents{12, 4, 1});
  CHECK(x.extent(-1) == 4);
  CHECK(elements(x.select(0, 1).slice(-1, 1, 2)) == std::vector{13, 14, 17, 18, 21, 22});
  CHECK(elements(x.select(2, 0).transposed()) == std::vector{0, 12, 4, 16, 8, 20});
  CHECK(x.permuted({2, 0, 1}).strides() == Extents{1, 12, 4});
  CHECK(elements(x.select(1, 0).slice(1, 3, 1).broadcast_to({2, 2, 2})) ==
        std::vector{3, 3, 15, 15, 3, 3, 15, 15});
  CHECK(x.slice(2, 0, 2).reshaped({6, 2}).strides() == Extents{4, 1});
  CHECK(elements(x.select(0, 1).select(0, 2).select(0, 3)) == std::vector{23});
  CHECK(elements(x.slice(1, 3, 0)).empty());
}

TEST_CASE("a view that does not fit is refused with the numbers") {
  const TensorView x(nullptr, DType::bf16, {2, 3});
  CHECK_THROWS_MATCHES(x.extent(-3), InputError, says("bf16[2, 3] has no axis -3"));
  CHECK_THROWS_MATCHES(x.slice(1, 2, 2), InputError, says("2 from index 2 of axis 1"));
  CHECK_THROWS_AS(x.select(0, -1), InputError);
  CHECK_THROWS_MATCHES(x.permuted({1, -1}), InputError, says("each of its axes once"));
  CHECK_THROWS_MATCHES(x.broadcast_to({4, 3}), InputError, says("bf16[2, 3] to [4, 3]"));
  CHECK_THROWS_MATCHES(x.reshaped({7}), InputError, says("6 elements against 7"));
  CHECK_THROWS_MATCHES(x.transposed().reshaped({6}), InputError, says("without a copy"));
  CHECK_THROWS_MATCHES(x.reshaped({6}).transposed(), InputError, says("two axes"));
  CHECK_THROWS_MATCHES(TensorView(nullptr, DType::u8, {-1}), InputError, says("negative extent"));
  CHECK_THROWS_MATCHES(TensorView(nullptr, DType::u8, {2}, {-1}), InputError, says("negative"));
  CHECK_THROWS_MATCHES(TensorView(nullptr, DType::u8, {2}, {1, 1}), InputError, says("each axis"));
  CHECK_THROWS_MATCHES(TensorView(nullptr, DType::u8, {i64{1} << 40, i64{1} << 40}), InputError,
                       says("too large"));
  CHECK_THROWS_MATCHES(Extents(std::vector<i64>(9)), InputError, says("at most 8 axes"));
}

TEST_CASE("downloads and fills follow any strides") {
  const Device device = testing::test_device();
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const Tensor whole = device.upload(counting(1024));
    const TensorView view = random_view(whole, random);
    CAPTURE(view.describe(), detail::join(view.strides()));
    REQUIRE(device.download<i32>(view) == positions(view, whole));

    std::vector<i32> expected = counting(1024);
    for (const i32 position : positions(view, whole)) {
      expected.at(position) = -1;
    }
    device.fill_bytes(view, 0xff);
    REQUIRE(device.download<i32>(whole) == expected);
  }
}

TEST_CASE("a reshape that is allowed keeps the order of the elements") {
  std::vector<i32> memory = counting(1024);
  const TensorView whole(memory.data(), DType::i32, {1024});
  std::mt19937 random(2);
  int strided_reshapes = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const TensorView view = random_view(whole, random);
    const i64 first = std::gcd(view.size(), static_cast<i64>(1 + (random() % 12)));
    try {
      const TensorView reshaped = view.reshaped({first, 1, view.size() / first});
      REQUIRE(positions(reshaped, whole) == positions(view, whole));
      strided_reshapes += view.is_dense() ? 0 : 1;
    } catch (const InputError&) {
      REQUIRE_FALSE(view.is_dense());
    }
    REQUIRE(positions(view.reshaped(view.extents()), whole) == positions(view, whole));
  }
  CHECK(strided_reshapes > 500);
}

TEST_CASE("uploads and downloads check the type and the count") {
  const Device device = testing::test_device();
  std::vector<i32> values = counting(6);
  const TensorView host(values.data(), DType::i32, {2, 3});
  CHECK(device.download<i32>(device.upload(host.transposed())) == std::vector{0, 3, 1, 4, 2, 5});
  CHECK(device.download<i32>(device.upload(std::span(values).first(2))) == std::vector{0, 1});
  CHECK(device.download<bool>(device.upload(std::vector{true, false})) == std::vector{true, false});
  CHECK(device.download_bytes(device.upload(values)).at(4) == std::byte{1});
  CHECK_THROWS_MATCHES(device.upload(values, {4, 2}), InputError, says("24 bytes as i32[4, 2]"));
  CHECK_THROWS_MATCHES(device.download<f32>(device.upload(values)), InputError,
                       says("cannot download i32[6] as f32[6]"));
}

TEST_CASE("a moved tensor takes its memory along") {
  const Device device = testing::test_device();
  std::vector<Tensor> tensors(2);
  tensors[0] = device.upload(counting(3));
  tensors[1] = std::move(tensors[0]);
  CHECK(tensors[0].size() == 0);
  tensors.erase(tensors.begin());
  CHECK(device.download<i32>(tensors[0]) == counting(3));
}

TEST_CASE("memory is aligned, and a huge tensor costs only what is touched") {
  const Device device = testing::test_device();
  const i64 size = GENERATE(i64{1}, i64{1000}, i64{3'300'000'000});
  const Tensor x = device.allocate(DType::u8, {size});
  CHECK(reinterpret_cast<std::uintptr_t>(x.data()) % 256 == 0);
  const TensorView ends(x.data(), DType::u8, {2}, {size - 1});
  device.fill_bytes(ends, 5);
  CHECK(device.download<u8>(ends) == std::vector<u8>{5, 5});
}

TEST_CASE("running out of memory names the bytes") {
  const Device device = testing::test_device();
  CHECK_THROWS_MATCHES(device.allocate(DType::f32, {i64{1} << 50}), OutOfMemory,
                       says("4503599627370496 bytes"));
  CHECK(device.download<i32>(device.upload(counting(2))) == counting(2));
}

TEST_CASE("a view passes through DLPack without a copy") {
  const auto type = static_cast<DType>(GENERATE(range(0, static_cast<int>(DType::bf16x2) + 1)));
  std::vector<u64> memory(24);
  const TensorView view = TensorView(memory.data(), type, {4, 6}).slice(1, 1, 3).transposed();
  const TensorView back = from_dlpack(to_dlpack(view, {kDLCPU, 0}));
  CHECK(back.data() == view.data());
  CHECK(back.dtype() == (type == DType::tf32 ? DType::f32 : type));
  CHECK(back.extents() == Extents{3, 4});
  CHECK(back.strides() == Extents{1, 6});
}

TEST_CASE("another library's DLPack tensor is read by the standard, or refused") {
  std::vector<u16> memory(8);
  std::vector<i64> shape{2, 3};
  DLTensor tensor{memory.data(), {kDLCUDA, 0}, 2, {kDLBfloat, 16, 1}, shape.data(), nullptr, 4};
  CHECK(from_dlpack(tensor).describe() == "bf16[2, 3]");
  CHECK(from_dlpack(tensor).data() == &memory[2]);
  CHECK(from_dlpack(tensor).is_dense());
  tensor.dtype = {kDLComplex, 64, 1};
  CHECK_THROWS_MATCHES(from_dlpack(tensor), InputError, says("code 5 with 64 bits"));
  tensor.device.device_type = kDLROCM;
  CHECK_THROWS_MATCHES(from_dlpack(tensor), InputError, says("device type 10"));
}

TEST_CASE("DLPack's stride of an axis of extent 1 means nothing") {
  std::vector<i32> memory(8);
  std::vector<i64> shape{1, 4, 1};
  std::vector<i64> strides{-4, 2, i64{1} << 62};
  const DLTensor tensor{memory.data(), {kDLCPU, 0},    3, {kDLInt, 32, 1},
                        shape.data(),  strides.data(), 0};
  CHECK(from_dlpack(tensor).strides() == Extents{4, 2, 1});
  shape.front() = 2;
  CHECK_THROWS_MATCHES(from_dlpack(tensor), InputError, says("none may be negative"));
}

TEST_CASE("a managed DLPack tensor carries ownership and the read-only flag") {
  auto memory = std::make_shared<std::vector<i32>>(counting(6));
  const std::weak_ptr<void> watch = memory;
  const TensorView bare(memory->data(), DType::i32, {2, 3});
  DLManagedTensorVersioned* const managed =
      to_managed_dlpack(Tensor(bare, std::move(memory)).read_only(), {kDLCPU, 0});
  CHECK(managed->version.major == DLPACK_MAJOR_VERSION);
  CHECK(managed->flags == DLPACK_FLAG_BITMASK_READ_ONLY);

  SECTION("until its last view goes") {
    const TensorView row = from_dlpack(managed).select(0, 1).reshaped({3, 1});
    CHECK_FALSE(watch.expired());
    const Device device = testing::test_device();
    CHECK(device.download<i32>(device.upload(row)) == std::vector{3, 4, 5});
    CHECK_THROWS_MATCHES(copy_on_host(row, row), InputError, says("read-only"));
    CHECK_THROWS_MATCHES(to_dlpack(row, {kDLCPU, 0}), InputError, says("to_managed_dlpack"));
  }
  SECTION("or until it is refused") {
    ++managed->version.major;
    CHECK_THROWS_MATCHES(from_dlpack(managed), InputError, says("Cubist reads DLPack 1"));
  }
  CHECK(watch.expired());
}

TEST_CASE("a view keeps a temporary tensor alive") {
  const Device device = testing::test_device();
  const auto make = [&] { return device.upload(counting(6), {2, 3}); };
  const TensorView whole = make();
  const TensorView& referred = make().view();
  const TensorView column = make().transposed().select(0, 2).reshaped({1, 2}).broadcast_to({2, 2});
  const Tensor other = device.upload(std::vector<i32>(6, -1));
  CHECK(device.download<i32>(whole) == counting(6));
  CHECK(device.download<i32>(referred) == counting(6));
  CHECK(device.download<i32>(column) == std::vector{2, 5, 2, 5});
}
