module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <utility>
#include <vector>

module cubist.bench.picks;

namespace cubist::bench {

Timer::Timer(const Rig& rig, i64 pool_size)
    : rig_(&rig), pool_size_(pool_size), workspace_(rig.device.allocate(DType::u8, {pool_size})) {}

Tensors Timer::next_tensors(const Tensors& layouts) {
  Tensors tensors;
  for (const TensorView& layout : layouts) {
    // Outputs have pools of their own, so that the inputs stay normal.
    Pool& pool = pools_[{layout.dtype(), &layout == &layouts.back()}];
    if (pool.memory.data() == nullptr) {
      pool.memory = normal_sets(*rig_, layout.dtype(), 1, pool_size_, 1);
    }
    const i64 count = ceil_div(layout.size(), 1024) * 1024;
    const i64 first = pool.next + count > pool_size_ ? 0 : pool.next;
    pool.next = first + count;
    const TensorView part = pool.memory.select(0, 0).slice(0, first, layout.size());
    tensors.push_back(part.as_strided(layout.extents(), layout.strides()));
  }
  return tensors;
}

Replay Timer::capture(const Tensors& layouts, int calls,
                      const std::function<void(const Tensors&)>& call) {
  std::vector<Tensors> sets(calls);
  std::ranges::generate(sets, [&] { return next_tensors(layouts); });
  Replay all = [sets, call] { std::ranges::for_each(sets, call); };
  if (rig_->device.is_simulator()) {
    return all;
  }
  return [rig = rig_, graph = rig_->device.capture(rig_->stream, all)] { graph(rig->stream); };
}

std::vector<std::vector<f64>> Timer::race(const std::vector<Replay>& replays, int rounds) const {
  std::vector<std::size_t> order;
  std::vector<Replay> turns;
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t turn = 0; turn < replays.size(); ++turn) {
      order.push_back(round % 2 == 0 || turn == 0 ? turn : replays.size() - turn);
      turns.push_back(replays[order.back()]);
    }
  }
  const std::vector<f64> times = rig_->device.time_each(rig_->stream, turns);
  std::vector<std::vector<f64>> samples(replays.size());
  for (std::size_t i = 0; i < times.size(); ++i) {
    samples[order[i]].push_back(times[i]);
  }
  return samples;
}

}  // namespace cubist::bench
