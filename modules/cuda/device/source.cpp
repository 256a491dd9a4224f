// A program's kernels as one CUDA source file.
module;
#include <algorithm>
#include <cstddef>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.cuda;

import :guards;
import :kernel;
import :placed_helpers;
import :prelude;
import :text;

namespace cubist::cuda {
namespace {

constexpr std::string_view preamble = R"(// $program for $target, written by Cubist.
// Compile it without contraction: -ffp-contract=off for Clang, --fmad=false for NVRTC.

#ifdef __CUDACC_RTC__
#pragma nv_diag_suppress 68, 111, 175, 177, 186, 549, 550  // what is unused, unreachable or constant
#define POSITION(variable, special_register) variable.x
#define PER_THREAD
#else
#pragma clang diagnostic ignored "-Weverything"
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __grid_constant__ __attribute__((grid_constant))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define POSITION(variable, special_register) __nvvm_read_ptx_sreg_##special_register##_x()
#define PER_THREAD [[clang::noconvergent]]
#endif
#define HELPER static __device__ inline __attribute__((always_inline))

// Integers are held unsigned, so that they wrap, and narrow floats as their bits.
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
using e4m3 = u8;
using e5m2 = u8;
using f16 = u16;
using bf16 = u16;
using tf32 = u32;
using f16x2 = u32;
using bf16x2 = u32;

template <class To, class From>
HELPER To bit_cast(From value) { return __builtin_bit_cast(To, value); }
)";

struct Attempt {
  DeviceSource source;
  std::set<std::string> helpers;
  bool hides_a_helper = false;
};

Attempt print(const ir::Program& program, const EmitOptions& options,
              const std::set<std::string>& avoided) {
  Attempt attempt;
  DeviceSource& source = attempt.source;
  source.entry_points = entry_points_of(program);
  Prelude prelude(program.target);
  FaultSites sites{.timeout_ms = options.wait_timeout_ms};
  std::set<std::string> locals;
  std::string kernels;
  for (std::size_t i = 0; i < program.kernels.size(); ++i) {
    Names names(avoided);
    KernelPrinter printer(program, i, prelude, names, sites, options.line_directives);
    kernels += '\n' + printer.print(source.entry_points[i]);
    source.shared_bytes.push_back(printer.shared_bytes());
    locals.insert(names.taken().begin(), names.taken().end());
  }
  if (options.line_directives) {
    kernels = PlacedHelpers(prelude.definitions()).place(kernels);
  }
  source.text = concat(substitute(preamble, {{"program", comment_text(program.name)},
                                             {"target", name_of(program.target)}}),
                       prelude.text(), kernels);
  source.fault_sites = sites.descriptions;
  attempt.helpers = prelude.names();
  attempt.hides_a_helper = std::ranges::any_of(
      attempt.helpers, [&](const std::string& helper) { return locals.contains(helper); });
  return attempt;
}

}  // namespace

std::vector<std::string> entry_points_of(const ir::Program& program) {
  Names names;
  std::vector<std::string> entry_points;
  entry_points.reserve(program.kernels.size());
  for (const ir::Kernel& kernel : program.kernels) {
    entry_points.push_back(names.claim(kernel.name, "unnamed") + "_kernel");
  }
  return entry_points;
}

DeviceSource emit_cuda(const ir::Program& program, const EmitOptions& options) {
  // Which helpers a program needs is known only once it is printed, and by then a local may have
  // taken the name of one.
  Attempt first = print(program, options, {});
  return first.hides_a_helper ? print(program, options, first.helpers).source
                              : std::move(first.source);
}

std::string describe_faults(const DeviceSource& source, std::span<const u64> record) {
  std::vector<std::string> lines;
  for (std::size_t i = 0; i < std::min(record.size(), source.fault_sites.size()); ++i) {
    if (record[i] != 0) {
      const u64 thread = (record[i] & 0xffff'ffff) - 1;
      lines.push_back(
          concat(source.fault_sites[i], " (block ", record[i] >> 32, ", thread ", thread, ')'));
    }
  }
  return join(lines, "\n");
}

}  // namespace cubist::cuda
