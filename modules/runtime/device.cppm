module;
#include <concepts>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

export module cubist.runtime:device;

import cubist.base;
import cubist.sim.verdict;
import :compile;
import :executable;
import :tensor;

namespace cubist::detail {
class Backend;
}  // namespace cubist::detail

export namespace cubist {

/// A stream that lives as long as a copy of this does.
class OwnedStream {
 public:
  explicit OwnedStream(std::shared_ptr<std::remove_pointer_t<Stream>> stream)
      : stream_(std::move(stream)) {}

  operator Stream() const { return stream_.get(); }

 private:
  std::shared_ptr<std::remove_pointer_t<Stream>> stream_;
};

struct CaptureOptions {
  /// Without it, the caller sees to it that every address is valid whenever the graph runs.
  bool keeps_memory = true;
};

/// A GPU, or the simulator. Copies share it, and any number of threads may use it.
class Device {
 public:
  /// The first GPU that has these features, else the simulator: see `fallback_reason`. It says on
  /// stderr why it passes over a GPU.
  static Device best(std::initializer_list<Feature> needed = {});

  /// The same, for all the features and the shared memory of a target.
  static Device best(const Target& needed);

  /// Uses the GPU's primary context, as the CUDA runtime does. Throws a `DeviceError`.
  static Device cuda(int ordinal = 0);

  /// Runs programs on the CPU, and checks them for races, deadlocks and other hazards.
  static Device simulator(const SimulatorOptions& options = {}, const Target& target = sm_90a);

  [[nodiscard]] const std::string& name() const;

  /// Its features and limits, with its own count of SMs.
  [[nodiscard]] const Target& target() const;

  [[nodiscard]] bool is_simulator() const;

  /// The CUDA version of its driver, such as "13.0"; empty for the simulator.
  [[nodiscard]] std::string driver_version() const;

  /// Why `best` chose the simulator; empty for any other device.
  [[nodiscard]] const std::string& fallback_reason() const;

  /// The same for all handles of one device, and never used for another: a key for caches.
  [[nodiscard]] u64 id() const;

  /// Dense, aligned to 256 bytes, and not initialised: the simulator reports the use of a byte that
  /// nothing wrote. Throws `OutOfMemory`.
  [[nodiscard]] Tensor allocate(DType dtype, const Extents& extents) const;

  /// A dense copy of a view of host memory. It is complete on return.
  [[nodiscard]] Tensor upload(const TensorView& host) const;

  /// Without `extents`, the tensor has one axis.
  template <class T, std::size_t Size>
  [[nodiscard]] Tensor upload(std::span<T, Size> values) const {
    return upload(values, {values.size()});
  }

  template <class T, std::size_t Size>
  [[nodiscard]] Tensor upload(std::span<T, Size> values, const Extents& extents) const {
    return upload_bytes(std::as_bytes(values), dtype_of<std::remove_const_t<T>>, extents);
  }

  template <Scalar T>
  [[nodiscard]] Tensor upload(const std::vector<T>& values) const {
    return upload(values, {values.size()});
  }

  template <Scalar T>
  [[nodiscard]] Tensor upload(const std::vector<T>& values, const Extents& extents) const {
    if constexpr (std::same_as<T, bool>) {
      const std::vector<u8> bytes(values.begin(), values.end());
      return upload_bytes(std::as_bytes(std::span(bytes)), DType::boolean, extents);
    } else {
      return upload(std::span(values), extents);
    }
  }

  /// `bytes` must be exactly the dense tensor's.
  [[nodiscard]] Tensor upload_bytes(std::span<const std::byte> bytes, DType dtype,
                                    const Extents& extents) const;

  /// Waits for `stream`, then copies `view` to a host view of the same type and extents.
  void download(const TensorView& view, const TensorView& host, Stream stream = nullptr) const;

  /// The elements, with the last index running fastest.
  template <Scalar T>
  [[nodiscard]] std::vector<T> download(const TensorView& view, Stream stream = nullptr) const {
    std::vector<std::conditional_t<std::same_as<T, bool>, u8, T>> values(view.size());
    download(view, TensorView(values.data(), dtype_of<T>, view.extents()), stream);
    if constexpr (std::same_as<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return values;
    }
  }

  [[nodiscard]] std::vector<std::byte> download_bytes(const TensorView& view,
                                                      Stream stream = nullptr) const;

  /// Queues the setting of every byte of every element. What lies between them is untouched.
  void fill_bytes(const TensorView& view, u8 byte, Stream stream = nullptr) const;

  /// Compiles for this device, unless the cubin is cached, and loads. A program that needs what the
  /// device lacks throws a `DeviceError`. Threads that call it compile in parallel.
  [[nodiscard]] Executable load(Program program, const CompileOptions& options = {}) const;

  /// Waits for the stream. Throws a `DeviceFault` if a kernel faulted.
  void synchronize(Stream stream = nullptr) const;

  /// A stream that does not wait for the default one.
  [[nodiscard]] OwnedStream create_stream() const;

  /// Records what `work` queues on `stream` as a CUDA graph, and returns a function that queues it
  /// on a stream. That keeps alive the tensors and executables that `work` used on this thread.
  /// The simulator has no graphs, and throws a `DeviceError`.
  [[nodiscard]] std::function<void(Stream)> capture(Stream stream,
                                                    const std::function<void()>& work,
                                                    const CaptureOptions& options = {}) const;

  /// Whether work queued on `stream` is being recorded into a CUDA graph, by Cubist or by anyone.
  [[nodiscard]] bool is_capturing(Stream stream) const;

  /// The microseconds that the device takes for what `work` queues on `stream`. It waits for that.
  [[nodiscard]] f64 time(Stream stream, const std::function<void()>& work) const;

  /// The same for each of several, queued back to back with one wait at the end.
  [[nodiscard]] std::vector<f64> time_each(Stream stream,
                                           std::span<const std::function<void()>> works) const;

 private:
  explicit Device(std::shared_ptr<const detail::Backend> backend) : backend_(std::move(backend)) {}

  std::shared_ptr<const detail::Backend> backend_;
};

}  // namespace cubist
