// A function for each way that a scalar is passed. The scalar is its kernel's first parameter.
import cubist;

namespace {

using namespace cubist;

template <Scalar T>
void store(Scope& s, Value<T> value, Out<f32> out) {
  s.grid(1, 1);
  out(0) = cast<f32>(value) + 1;
}

}  // namespace

void cubist_exports(Exports& exports) {
  // Python has taken this name.
  const ScalarSpec value = scalar("lambda");
  exports.add("with_bool", store<bool>, value, shape(1));
  exports.add("with_i8", store<i8>, value, shape(1));
  exports.add("with_bf16", store<bf16>, value, shape(1));
  exports.add("with_f32", store<f32>, value, shape(1));
}
