// What the lessons share: a device, checks that set the exit status, and a timer.
module;
#include <cmath>
#include <cstdio>
#include <functional>
#include <optional>
#include <string>
#include <vector>

export module samples.lesson;

export import cubist.reference;
import cubist;
import samples.timing;

using namespace cubist;

export namespace samples {

/// How far f32 arithmetic may stray from an exact value, before the result is rounded to its type.
struct Slack {
  f64 absolute = 0;
  f64 relative = 0;
};

class Lesson {
 public:
  /// Takes a GPU that can do all that `needed` can, else the simulator.
  explicit Lesson(const char* title, const std::optional<Target>& needed = {})
      : device(needed ? Device::best(*needed) : Device::best()) {
    std::printf("%s\ndevice: %s\n", title, device.name().c_str());
    if (device.is_simulator()) {
      std::printf("        (%s)\n", device.fallback_reason().c_str());
    }
  }

  [[nodiscard]] int size(int on_simulator, int on_gpu) const {
    return device.is_simulator() ? on_simulator : on_gpu;
  }

  /// Full of NaN, so that an element that a kernel misses shows.
  [[nodiscard]] Tensor output(DType dtype, const Extents& extents) const {
    Tensor tensor = device.allocate(dtype, extents);
    device.fill_bytes(tensor, 0xFF);
    return tensor;
  }

  [[nodiscard]] Tensor on_host(const TensorView& tensor) const {
    Tensor host = Device::simulator().allocate(tensor.dtype(), tensor.extents());
    device.download(tensor, host);
    return host;
  }

  void expect(bool holds, const std::string& what) {
    std::printf("%s %s\n", holds ? "ok:    " : "FAILED:", what.c_str());
    has_failed_ |= !holds;
  }

  void expect(const reference::Comparison& comparison, const std::string& what) {
    expect(comparison.passed(), what + ", " + comparison.describe());
  }

  /// `result` is on the device, and `exact` has its elements in row-major order.
  void expect(const TensorView& result, const std::vector<f64>& exact, const Slack& slack,
              const std::string& what) {
    const std::vector<f64> found = reference::values_of(on_host(result));
    reference::Comparison comparison{result.dtype(), result.size()};
    for (i64 i = 0; i < result.size(); ++i) {
      comparison.add(i / result.extent(-1), i % result.extent(-1), found[i], exact.at(i),
                     slack.absolute + slack.relative * std::abs(exact.at(i)));
    }
    expect(comparison, what + " " + result.describe());
  }

  /// On a GPU, prints the time of `work`, and its `amount` of operations or bytes as a rate.
  void time(f64 amount, const char* tera_unit, const std::function<void(Stream)>& work) const {
    if (!device.is_simulator()) {
      const f64 us = microseconds_per_call(device, 2, [&](Stream stream, int) { work(stream); });
      std::printf("        %.1f us, %.2f %s\n", us, 1e-6 * amount / us, tera_unit);
    }
  }

  [[nodiscard]] int status() const { return has_failed_ ? 1 : 0; }

  Device device;

 private:
  bool has_failed_ = false;
};

/// The problem of every rung of the GEMM ladder: d = a * b in bf16, with b stored as a linear
/// layer's weight is, N x K. On the simulator, no tile divides it.
class Ladder {
 public:
  explicit Ladder(Lesson& lesson)
      : lesson_(&lesson),
        m_(lesson.size(136, 4096)),
        n_(lesson.size(264, 4096)),
        k_(lesson.size(328, 4096)),
        a_(reference::random_normal(DType::bf16, {m_, k_}, 1)),
        weight_(reference::random_normal(DType::bf16, {n_, k_}, 2)) {}

  /// Specialises `kernel(s, a, b, d)` for the problem, runs it, checks it and times it.
  template <class Kernel>
  void climb(const std::string& rung, const Kernel& kernel) const {
    run(rung, compile(lesson_->device, kernel, shape(m_, k_).named("a"),
                      shape(k_, n_).column_major().named("b"), shape(m_, n_).named("d")));
  }

 private:
  void run(const std::string& rung, const Executable& gemm) const {
    const Tensor a = lesson_->device.upload(a_);
    const Tensor weight = lesson_->device.upload(weight_);
    const Tensor d = lesson_->output(DType::bf16, {m_, n_});
    gemm(a, weight.transposed(), d);
    lesson_->expect(reference::check_matmul(a_, weight_.transposed(), lesson_->on_host(d)), rung);
    lesson_->time(2.0 * m_ * n_ * k_, "TFLOP/s", [&](Stream stream) {
      gemm.launch({.stream = stream}, a, weight.transposed(), d);
    });
  }

  Lesson* lesson_;
  int m_;
  int n_;
  int k_;
  Tensor a_;
  Tensor weight_;
};

}  // namespace samples
