// A fake driver to run against, and plans written by hand around kernels that do nothing.
#pragma once

#include <dlfcn.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "fake_driver.hpp"

import cubist.ir;
import cubist.testing;

namespace cubist::faking {

using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::MessageMatches;
using Kind = ir::ExpressionKind;
using Names = std::vector<std::string>;
using Words = std::vector<u64>;

inline auto says(const std::string& part) {
  return MessageMatches(ContainsSubstring(part));
}

/// A fresh copy of the fake driver, which `Device::cuda` uses while this lives.
class FakeGpu {
 public:
  FakeGpu() {
    std::filesystem::copy_file(CUBIST_FAKE_DRIVER, path_);
    void* const library = dlopen(path_.c_str(), RTLD_NOW);
    REQUIRE(library != nullptr);
    state_ = reinterpret_cast<FakeDriver* (*)()>(dlsym(library, "fake_driver"))();
  }

  FakeDriver* operator->() const { return state_; }

  /// The calls that `work` makes, but for those that only set the thread's state or ask about
  /// memory.
  Names calls_of(const std::function<void()>& work) const {
    state_->calls.clear();
    work();
    std::erase_if(state_->calls, [](const std::string& name) {
      return name.starts_with("cuCtx") || name.starts_with("cuThread") ||
             name.starts_with("cuPointer");
    });
    return state_->calls;
  }

 private:
  testing::ScratchFolder folder_;
  std::string path_ = folder_.file("libcuda.so.1");
  testing::ScopedVariable choice_{"CUBIST_CUDA_DRIVER", path_.c_str()};
  FakeDriver* state_ = nullptr;
};

/// One kernel over `x` [rows, columns] of bf16, with a block for each row.
struct Sketch {
  explicit Sketch(const Target& target = sm_90a) {
    program = {.name = "idle", .target = target};
    program.plan.arguments.push_back({.name = "x", .type = DType::bf16, .rank = 2});
    add_kernel("first");
  }

  ir::ExpressionId add(const ir::Expression& expression) {
    program.plan.expressions.push_back(expression);
    return static_cast<ir::ExpressionId>(program.plan.expressions.size() - 1);
  }
  ir::ExpressionId constant(i64 value) { return add({.constant = value}); }
  ir::ExpressionId extent(int axis) { return add({.kind = Kind::extent, .axis = axis}); }
  ir::Kernel& kernel() { return program.kernels.back(); }
  ir::Launch& launch() { return program.plan.launches.back(); }

  void add_kernel(const std::string& name) {
    program.kernels.push_back({.name = name, .block_size = 64});
    program.plan.launches.push_back({.blocks = extent(0)});
  }

  void add_parameter(DType type, ir::ExpressionId value) {
    kernel().parameters.push_back(kernel().add_value(type));
    launch().parameters.push_back(value);
  }

  /// 1024 bytes for each column of `x`; the second half is zeroed.
  void add_workspace() {
    const auto half = add({.kind = Kind::multiply, .operands = {extent(1), constant(512)}});
    program.plan.scratch = {{.name = "partials", .offset = constant(0), .bytes = half},
                            {.name = "flags", .offset = half, .bytes = half, .zeroed = true}};
    add_parameter(DType::u64, add({.kind = Kind::workspace}));
  }

  ir::TensorMapRecipe& add_map() {
    const auto pitch =
        add({.kind = Kind::multiply, .operands = {add({.kind = Kind::stride}), constant(2)}});
    launch().tensor_maps.push_back({.name = "tiles",
                                    .address = add({.kind = Kind::address}),
                                    .extents = {extent(1), extent(0)},
                                    .byte_strides = {pitch},
                                    .box = {32, 8},
                                    .element_strides = {1, 2},
                                    .swizzle = SwizzleWidth::b64,
                                    .l2_promotion_bytes = 256});
    return launch().tensor_maps.back();
  }

  Program program;
};

/// The fake driver never reads a kernel's tensors.
inline TensorView matrix(i64 rows, i64 columns, u64 address = 0x10000) {
  return {reinterpret_cast<void*>(address), DType::bf16, {rows, columns}};
}

}  // namespace cubist::faking
