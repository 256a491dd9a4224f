module;
#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

module concurrent;

import :author;

namespace concurrent {
namespace {

/// Of an H100's 132 SMs. Blocks that spin for each other must all be resident.
constexpr int resident_blocks = 128;
constexpr int most_threads = 64 * 1024;
constexpr i64 most_global_bytes = i64{32} << 20;

Group draw_group(Random& random) {
  Group group{.threads = random.among({32, 32, 64, 64, 128, 128, 128, 128, 256, 256, 1024})};
  if (random.chance(group.threads > 256 ? 85 : 45)) {
    group.is_cluster = random.chance(80);
    group.blocks = group.is_cluster && group.threads <= 128 ? random.among({2, 2, 4}) : 2;
  }
  return group;
}

void add_steps(Author& a) {
  const int threads = a.group.threads;
  // The largest blocks are there to keep many loads in flight, and are slow to simulate.
  if (threads > 256) {
    return exchange_cells(a);
  }
  bool has_multiplied = threads % warpgroup_size != 0;
  for (int steps = a.random.among({1, 1, 2, 2, 3}); steps > 0; --steps) {
    if (!has_multiplied && a.random.chance(18)) {
      has_multiplied = true;
      multiply(a);
    } else {
      a.random.among({exchange_cells, exchange_cells, exchange_cells, exchange_cells,
                      load_asynchronously, store_asynchronously, combine_atomically,
                      combine_atomically, use_warp, branch_apart})(a);
    }
  }
}

}  // namespace

Words Specimen::computed_on_host() const {
  Words words = input;
  for (const auto& step : steps) {
    step(words);
  }
  return words;
}

Specimen generate(u64 seed) {
  Random random{Random{seed}.next()};
  Specimen specimen{.group = draw_group(random)};
  const Group& group = specimen.group;
  specimen.input.resize(group.size());
  std::ranges::generate(specimen.input, [&] { return static_cast<u32>(random.next()); });

  i64 global_bytes = 0;
  const auto kernel = [&](Scope& s, In<u32> x, Out<u32, 2> y, Value<i32> zero) {
    if (group.is_cluster) {
      s.set_cluster_size(group.blocks);
    }
    s.grid(y.extent(0) * group.blocks, group.threads);
    Author a{s, specimen, random, x, y.extent(0), zero};
    // A peer's shared memory is there only between these two barriers.
    if (group.is_cluster) {
      s.sync_cluster();
    }
    add_steps(a);
    y(a.group_index, a.member) = a.word;
    if (group.is_cluster) {
      s.cluster_arrive(a.weakens("last cluster arrival relaxed") ? MemoryOrder::relaxed
                                                                 : MemoryOrder::release);
      s.cluster_wait();
    }
    global_bytes = a.global_bytes();
  };
  specimen.program = expand(ExpandOptions{.name = "concurrent"}, kernel, shape(group.size()),
                            shape(dynamic, group.size()));

  const bool spins_across_blocks = group.blocks > 1 && !group.is_cluster;
  const i64 blocks = spins_across_blocks ? resident_blocks : 4 * resident_blocks;
  specimen.groups_on_gpu = static_cast<int>(
      std::min({blocks / group.blocks, i64{most_threads / group.size()},
                std::max<i64>(1, most_global_bytes / std::max<i64>(1, global_bytes))}));
  return specimen;
}

Judgement judge(const Specimen& specimen, int schedules) {
  const i64 size = specimen.group.size();
  Words input = specimen.input;
  Judgement judgement;
  for (int schedule = 0; schedule < schedules; ++schedule) {
    Words bits(size);
    const Verdict verdict =
        simulate(specimen.program, {.seed = static_cast<u64>(schedule), .counts = false},
                 TensorView(input.data(), DType::u32, {size}),
                 TensorView(bits.data(), DType::u32, {1, size}), 0);
    judgement.verdict = describe(verdict);
    if (verdict.outcome != Outcome::clean) {
      judgement.standing = Standing::reported;
      break;
    }
    if (schedule > 0 && bits != judgement.bits) {
      judgement.standing = Standing::undetermined;
    }
    judgement.bits = std::move(bits);
  }
  return judgement;
}

Rig::Rig(Device device, int runs)
    : device_(std::move(device)),
      runs_(runs),
      outputs_(device_.allocate(DType::u32, {i64{runs} * most_threads})) {}

int Rig::differing_runs(const Specimen& specimen, const Executable& executable,
                        const Words& bits) const {
  const i64 size = specimen.group.size();
  const Tensor input = device_.upload(specimen.input);
  // Every fourth run has one group, which has the memory system to itself and so keeps other time.
  const auto groups_in = [&](int run) { return run % 4 == 1 ? 1 : specimen.groups_on_gpu; };
  i64 words = 0;
  for (int run = 0; run < runs_; ++run) {
    const TensorView output = outputs_.slice(0, words, groups_in(run) * size);
    device_.fill_bytes(output, 0);
    executable(input, output.reshaped({groups_in(run), size}), 0);
    words += output.size();
  }
  const Words results = device_.download<u32>(outputs_.slice(0, 0, words));
  int differing = 0;
  const u32* row = results.data();
  for (int run = 0; run < runs_; ++run) {
    bool differs = false;
    for (int group = 0; group < groups_in(run); ++group, row += size) {
      differs = differs || !std::equal(bits.begin(), bits.end(), row);
    }
    differing += differs ? 1 : 0;
  }
  return differing;
}

}  // namespace concurrent
