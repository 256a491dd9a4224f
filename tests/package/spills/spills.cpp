// A kernel that holds 100 values in each of 1024 threads, which have 64 registers each.
import cubist;

namespace {

using namespace cubist;

void hoard(Scope& s, InOut<f32, 2> x) {
  constexpr int count = 100;
  s.grid(1, 1024);
  auto held = s.local<f32>("held", count);
  for (int i = 0; i < count; ++i) {
    held(i) = x(i, s.thread_index());
  }
  s.sync_block();
  for (int i = 0; i < count; ++i) {
    x(i, 1023 - s.thread_index()) = held(i);
  }
}

}  // namespace

void cubist_exports(Exports& exports) {
  exports.add("hoard", hoard, shape(100, 1024));
}
