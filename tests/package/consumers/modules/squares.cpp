// It includes no header: looping over, comparing and unpacking what Cubist returns must need none.
import cubist;

namespace {

using namespace cubist;

void squares(Scope& s, Out<i32> y) {
  s.grid(1, 4);
  y(s.thread_index()) = s.thread_index() * s.thread_index();
}

}  // namespace

/// 0 + 1 + 4 + 9, or -1.
extern "C" int sum_of_squares() {
  const Device device = Device::simulator();
  const Tensor y = device.allocate(DType::i32, {4});
  compile(device, squares)(y);
  int total = 0;
  for (const i32 value : device.download<i32>(y)) {
    total += value;
  }
  const bool compares =
      name_of(sm_90a) + "!" == "sm_90a!" && device.download<i32>(y) == device.download<i32>(y);
  try {
    static_cast<void>(parse_target("sm_1"));
  } catch (const InputError&) {
    return compares ? total : -1;
  }
  return -1;
}
