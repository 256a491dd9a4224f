// A program of two kernels that share a workspace.
import cubist;

namespace {

using namespace cubist;

void scaled_sum(Scope& s, In<f32, 1> x, Value<f32> scale, Out<f32, 1> total) {
  constexpr int threads = 128;
  s.require(total.extent(0) == 1, "total must have 1 element, but has {}", total.extent(0));
  auto partial = s.zeroed_workspace<f32>("partial", s.sm_count());

  s.kernel("gather", [&] {
    s.grid(s.sm_count(), threads);
    Var<f32> sum = 0.0F;
    for (auto i : s.range(s.global_index(), x.extent(0), s.global_size())) {
      sum += x(i);
    }
    atomic_add(partial.pointer(s.block_index()), sum);
  });

  s.kernel("finish", [&] {
    s.grid(1, 1);
    s.wait_for_previous_kernel();
    Var<f32> sum = 0.0F;
    for (auto i : s.range(s.sm_count())) {
      sum += partial(i);
    }
    total(0) = scale * sum;
  });
}

}  // namespace

void cubist_exports(Exports& exports) {
  exports.add("scaled_sum", scaled_sum, any_tensor("x"), scalar("scale"), any_tensor("total"));
}
