#include <catch2/catch_test_macros.hpp>
#include <optional>
#include <random>
#include <set>
#include <vector>

import cubist.operation;

using namespace cubist;

TEST_CASE("a size class's top is at least its extent, and a doubling has so many") {
  for (const int classes : {1, 2, 3, 8}) {
    std::set<i64> tops;
    for (i64 extent = 1; extent <= 2048; ++extent) {
      const i64 top = op::class_top(extent, classes);
      REQUIRE(top >= extent);
      REQUIRE(op::class_top(top, classes) == top);
      if (extent > 1024) {
        tops.insert(top);
      }
    }
    CHECK(std::ssize(tops) == classes);
  }
}

TEST_CASE("forms that differ only in a dynamic extent are equal") {
  const auto heads = [](i64 batch, i64 tokens) {
    return TensorForm::of({nullptr, DType::bf16, {batch, 4, tokens, 64}}).with_dynamic(2, 128);
  };
  CHECK(heads(1, 100) == heads(1, 77));
  CHECK(heads(3, 100) == heads(3, 77));
  CHECK(heads(3, 100).with_dynamic(0, 4) == heads(4, 128).with_dynamic(0, 4));
  CHECK(heads(1, 100) != heads(3, 100));

  const TensorView cache{nullptr, DType::bf16, {3, 4, 4096, 64}};
  CHECK(TensorForm::of(cache.slice(2, 0, 100)).with_dynamic(2, 128) == heads(3, 128));
}

TEST_CASE("a dynamic form takes the view that it was made from, and knows its alignment") {
  std::mt19937 engine(1);
  const auto draw = [&](int most) { return static_cast<i64>(1 + engine() % most); };
  for (int trial = 0; trial < 200; ++trial) {
    const Extents whole{draw(3), draw(20), 1 + draw(24)};
    const TensorView dense{nullptr, DType::bf16, whole};
    const TensorView view = (trial % 2 == 0 ? dense : dense.permuted({2, 0, 1}))
                                .slice(1, 0, draw(static_cast<int>(whole[trial % 2 == 0 ? 1 : 0])));
    const TensorForm exact = TensorForm::of(view);
    const TensorForm form = exact.with_dynamic(trial % 3, 1 + draw(40));
    const TensorSpec spec = form.spec("x");
    for (int axis = 0; axis < 3; ++axis) {
      const Dimension stride = spec.given_strides.value().at(axis);
      if (view.extent(axis) > 1) {
        REQUIRE(stride.value.value_or(view.stride(axis)) == view.stride(axis));
        REQUIRE(view.stride(axis) % stride.multiple == 0);
        REQUIRE((stride.value || (form.strides[axis] % 8 == 0) == (stride.multiple == 8)));
      }
    }
  }
}

TEST_CASE("make_dynamic takes forms, optional forms and lists") {
  TensorForm form = TensorForm::of({nullptr, DType::f32, {5, 8}});
  std::optional<TensorForm> absent;
  std::vector<TensorForm> list{form, form};
  op::make_dynamic("rows", op::Range::size_class, 0, form, absent, list);
  CHECK((form.is_dynamic(0) && form.extents == Extents{8, 8}));
  CHECK((!absent && list == std::vector{form, form}));
}
