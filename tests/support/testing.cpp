module;
#include <catch2/catch_test_macros.hpp>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

module cubist.testing;

import cubist.clang_cuda;
import cubist.reference;
import cubist.testing.wgmma_scan;

namespace cubist::testing {
namespace {

bool gpu_is_asked_for() {
  const char* const value = std::getenv("CUBIST_TEST_DEVICE");
  const std::string_view choice = value == nullptr ? "" : value;
  if (!choice.empty() && choice != "cuda" && choice != "sim") {
    throw InputError(detail::concat("CUBIST_TEST_DEVICE must be cuda or sim, not '", choice, "'"));
  }
  return choice == "cuda";
}

void set_variable(const std::string& name, const char* value) {
  if (value == nullptr) {
    unsetenv(name.c_str());
  } else {
    setenv(name.c_str(), value, 1);
  }
}

}  // namespace

Device test_device(const SimulatorOptions& options) {
  return gpu_is_asked_for() ? Device::cuda() : Device::simulator(options);
}

Device gpu_or_skip() {
  Device device = gpu_is_asked_for() ? Device::cuda() : Device::best();
  if (device.is_simulator()) {
    SKIP("needs a GPU: " << device.fallback_reason());
  }
  return device;
}

ScratchFolder::ScratchFolder() : path_(std::filesystem::temp_directory_path() / "cubist-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot create " + path_);
  }
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string ScratchFolder::file(std::string_view name) const {
  return detail::concat(path_, "/", name);
}

ScopedVariable::ScopedVariable(std::string name, const char* value) : name_(std::move(name)) {
  if (const char* const before = std::getenv(name_.c_str())) {
    before_ = before;
  }
  set_variable(name_, value);
}

ScopedVariable::~ScopedVariable() {
  set_variable(name_, before_ ? before_->c_str() : nullptr);
}

Tensor normal_tensor(DType dtype, i64 count, u64 seed) {
  return reference::random_normal(dtype, {count}, seed);
}

Tensor integer_tensor(DType dtype, i64 count, u64 seed, int limit) {
  return reference::random_integers(dtype, {count}, seed, limit);
}

std::string disassemble(std::span<const std::byte> cubin) {
  return cuda::disassemble(std::string(reinterpret_cast<const char*>(cubin.data()), cubin.size()));
}

void check_sass(const std::string& sass, const std::vector<std::string>& instructions) {
  for (const std::string& instruction : instructions) {
    INFO(instruction);
    CHECK(sass.find(instruction) != std::string::npos);
  }
  CHECK(sass.find(" STL") == std::string::npos);
  const WgmmaScan scan = scan_wgmmas(sass);
  CAPTURE(scan.hazards);
  CHECK(scan.hazards.empty());
}

}  // namespace cubist::testing
