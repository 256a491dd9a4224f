// The data-parallel scheduler, and split-K by workspace and by cluster. Parts of K are added in a
// fixed order, and no block waits for one outside its own cluster.
module;
#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.components;

namespace cubist {
namespace {

/// Whole tiles, dealt to persistent blocks.
template <Scalar Sum>
class DataParallel : public TileScheduler<Sum> {
 public:
  DataParallel(Scope& s, const TileSpace& space) : schedule_(s, space.grid), steps_(space.steps) {}

  [[nodiscard]] SchedulerTraits traits() const override { return {.reads_memory = false}; }

  [[nodiscard]] WorkItems items() const override {
    const Scope& s = Scope::current();
    return {.first = s.cluster_index(),
            .end = schedule_.item_count(),
            .stride = max(s.block_count() / s.cluster_size(), 1)};
  }

  [[nodiscard]] WorkTile tile(const Value<i32>& item) const override {
    const TilePosition corner = schedule_.position(item);
    return {.corner = corner,
            .lhs_batch = corner.batch,
            .rhs_batch = corner.batch,
            .steps = steps_,
            .may_be_empty = steps_.known().value_or(0) == 0};
  }

 protected:
  [[nodiscard]] const Size& steps() const { return steps_; }

 private:
  TileSchedule schedule_;
  Size steps_;
};

/// A part of K is a layer of the cluster, or a matrix of the output, which then has `splits`
/// matrices for each of the operands' batches.
template <Scalar Sum>
class SplitK : public DataParallel<Sum> {
 public:
  SplitK(Scope& s, const PipelineConfig& config, const TileSpace& space)
      : DataParallel<Sum>(s, space), splits_(config.splits), layers_(config.cluster_layers) {}

  [[nodiscard]] WorkTile tile(const Value<i32>& item) const override {
    const TilePosition corner = DataParallel<Sum>::tile(item).corner;
    const Size share = ceil_div(this->steps(), splits_ * layers_);
    const Value<i32> first = (corner.batch % splits_ + corner.layer) * share;
    const Value<i32> batch = corner.batch / splits_;
    return {.corner = corner,
            .lhs_batch = batch,
            .rhs_batch = batch,
            .first_step = first,
            .steps = clamp(this->steps() - first, 0, share)};
  }

  void reduce(const Value<i32>& /*item*/, Accumulator<Sum>& sums,
              TileScheduler<Sum>::Finish finish) const override {
    finish(layers_ > 1 ? add_across_cluster(sums.read()) : sums.read());
  }

 private:
  static RegisterTile<Sum> add_across_cluster(const RegisterTile<Sum>& sums);

  int splits_;
  int layers_;
};

/// A reduce-scatter through DSMEM: each block gets the total of its own share of the columns. A
/// block does this once.
template <Scalar Sum>
RegisterTile<Sum> SplitK<Sum>::add_across_cluster(const RegisterTile<Sum>& sums) {
  Scope& s = Scope::current();
  const Team team = current_team();
  const int blocks = s.cluster_size();
  const int columns = sums.columns() / blocks;
  // Each thread sends its elements to the thread of the same number, so any layout will do.
  const TileLayout layout = sums.columns(0, columns).layout();
  const int last = layout.registers() - 1;
  const int lines = last / 4 + 1;
  const auto inbox =
      s.shared<Sum>("cluster sums", blocks, team.count, lines, team.size() * 4).unchecked();
  const MBarrier delivered = s.mbarriers("cluster sums delivered", team.count, blocks)[team.index];

  for (int owner = 0; owner < blocks; ++owner) {
    const std::vector<Value<Sum>> share = sums.columns(owner * columns, columns).elements(layout);
    for (int line = 0; line < lines; ++line) {
      const auto element_at = [&](int i) { return share[std::min(4 * line + i, last)]; };
      inbox.on_peer(owner).store({s.cluster_rank(), team.index, line, team.thread * 4},
                                 Line<Sum, 4>::generate(element_at));
    }
  }
  sync_team();
  const auto announce = [&] { delivered.on_peer(team.thread).arrive(MemoryScope::cluster); };
  s.if_(team.thread < blocks, announce);
  delivered.wait(0, MemoryScope::cluster);

  std::vector<Value<Sum>> total;
  for (int line = 0; line < lines; ++line) {
    Line<Sum, 4> added = inbox.template load<4>({0, team.index, line, team.thread * 4});
    for (int sender = 1; sender < blocks; ++sender) {
      added = added + inbox.template load<4>({sender, team.index, line, team.thread * 4});
    }
    for (int i = 0; i < 4 && 4 * line + i <= last; ++i) {
      total.push_back(added[i]);
    }
  }
  return RegisterTile<Sum>::from_elements(layout, total);
}

}  // namespace

template <Scalar Sum>
std::unique_ptr<TileScheduler<Sum>> make_scheduler(Scope& s, const PipelineConfig& config,
                                                   const TileSpace& space) {
  if (config.splits * config.cluster_layers > 1) {
    return std::make_unique<SplitK<Sum>>(s, config, space);
  }
  return std::make_unique<DataParallel<Sum>>(s, space);
}

template std::unique_ptr<TileScheduler<f32>> make_scheduler(Scope&, const PipelineConfig&,
                                                            const TileSpace&);
template std::unique_ptr<TileScheduler<i32>> make_scheduler(Scope&, const PipelineConfig&,
                                                            const TileSpace&);

}  // namespace cubist
