module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

module cubist.ir;

namespace cubist::ir {
namespace {

// The blocks of a cluster share a GPC. Cards of one model differ in how many SMs each GPC has, so
// the model takes the worse of two layouts, each repeated or cut short to the SM count. One has
// as many full GPCs as can be. The other has uneven ones, and pairs of SMs that belong to none.
constexpr std::array full_gpcs{18};
constexpr std::array uneven_gpcs{16, 2, 16, 18, 2, 16, 8, 2, 16, 18, 2, 16};

/// With one block on each SM.
i64 clusters_in(std::span<const int> gpcs, int sm_count, int cluster_size) {
  i64 clusters = 0;
  std::size_t next = 0;
  for (int left = sm_count; left > 0; next = (next + 1) % gpcs.size()) {
    const int sms = std::min(left, gpcs[next]);
    clusters += sms / cluster_size;
    left -= sms;
  }
  return clusters;
}

i64 blocks_on_an_sm(const Target& target, const Kernel& kernel) {
  constexpr i64 reserved_bytes = 1024;
  constexpr i64 granule_bytes = 128;
  const i64 threads = std::max<i64>(ceil_div(kernel.block_size, warp_size), 1) * warp_size;
  const i64 bytes = ceil_div(kernel.shared_bytes() + reserved_bytes, granule_bytes) * granule_bytes;
  const i64 slots = kernel.cluster_size > 1 ? 8 : block_slots(target);
  i64 blocks = std::min(
      {slots, target.threads_per_sm / threads, (target.shared_bytes + reserved_bytes) / bytes});
  bool sets_registers = false;
  walk(kernel.body, [&](const Operation& operation) {
    sets_registers = sets_registers || operation.opcode == Opcode::set_registers;
  });
  if (sets_registers) {
    const i64 registers = std::max(kernel.entry_registers(), 1) * threads;
    blocks = std::min(blocks, Target::registers_per_sm / registers);
  }
  return blocks;
}

}  // namespace

int block_slots(const Target& target) {
  if (target.compute_capability == 86 || target.compute_capability == 87) {
    return 16;
  }
  return target.threads_per_sm >= 2048 ? 32 : 24;
}

bool asks_residency(const Plan& plan, std::size_t kernel) {
  return std::ranges::any_of(plan.expressions, [&](const Expression& expression) {
    return expression.kind == ExpressionKind::resident_clusters &&
           index(expression.argument) == kernel;
  });
}

int resident_clusters(const Kernel& kernel, int sm_count, i64 fitting) {
  const i64 promised = i64{sm_count} * kernel.blocks_per_sm / std::max(kernel.cluster_size, 1);
  return static_cast<int>(std::max<i64>(std::min(promised, fitting), 1));
}

i64 modelled_clusters(const Target& target, const Kernel& kernel, int sm_count) {
  const int size = std::max(kernel.cluster_size, 1);
  const i64 clusters =
      std::min(clusters_in(full_gpcs, sm_count, size), clusters_in(uneven_gpcs, sm_count, size));
  return std::max<i64>(clusters * blocks_on_an_sm(target, kernel), 1);
}

Capacity modelled_capacity(const Program& program, int sm_count) {
  Capacity capacity{.sm_count = sm_count};
  for (const Kernel& kernel : program.kernels) {
    capacity.resident_clusters.push_back(
        resident_clusters(kernel, sm_count, modelled_clusters(program.target, kernel, sm_count)));
  }
  return capacity;
}

}  // namespace cubist::ir
