// The lowering of graphs onto the library's kernels.
module;
#include <optional>
#include <span>
#include <vector>

export module cubist.kernels.lowering;

export import cubist;
export import cubist.graph;

export namespace cubist {

/// Handles every op but `ops::Custom`.
class LibraryLowering : public Lowering {
 public:
  /// Takes the config that each operation would run there for its very shape, tuned ones included.
  explicit LibraryLowering(const Device& device) : target_(device.target()), device_(device) {}

  /// Needs no device, and reads no dispatch table. Convolutions get fixed tiles, unless there is an
  /// SM count.
  explicit LibraryLowering(const Target& target) : target_(target) {}

  /// A copy that narrows each convolution's tiles, by `pick_adaptive_block_n`, until they fill this
  /// many SMs. It reads no dispatch table.
  [[nodiscard]] LibraryLowering with_sm_count(int sm_count) const;

  [[nodiscard]] bool handles(const Graph& graph, NodeId node) const override;
  [[nodiscard]] std::vector<NodeId> fused_into(const LoweringContext& context,
                                               NodeId node) const override;
  TensorView lower_node(LoweringContext& context, NodeId node) const override;

 private:
  Target target_;
  std::optional<Device> device_;
  bool adapts_ = false;
};

/// The first of `candidates`, which go from widest to narrowest, that cuts `extent` into enough
/// tiles for `fixed_blocks * tiles >= target_blocks`; else the last.
int pick_adaptive_block_n(i64 extent, i64 fixed_blocks, i64 target_blocks,
                          std::span<const int> candidates);

}  // namespace cubist
