// What the simulator and a GPU each supply behind `Device` and `Executable`.
module;
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.runtime:backend;

import cubist.ir;
import cubist.sim.verdict;
import :compile;
import :device;
import :executable;
import :tensor;

namespace cubist::detail {

/// Throws an `InputError` unless the caller's workspace can serve for `needed` bytes.
void check_workspace(const TensorView& workspace, i64 needed, const ir::Plan& plan,
                     std::span<const ir::ArgumentValue> arguments);

/// Throws an `InputError` for the first tensor against which `objection(address, bytes)` has words.
template <class Objection>
void check_reach(const ir::Plan& plan, std::span<const ir::ArgumentValue> arguments,
                 const TensorView& workspace, const Objection& objection) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const ir::ArgumentValue& value = arguments[i];
    if (!value.is_tensor) {
      continue;
    }
    if (const std::string words = objection(value.bits, value.span_bytes()); !words.empty()) {
      throw InputError(concat("argument '", plan.arguments[i].name, "', ", name_of(value.type), "[",
                              join(std::span(value.extents).first(value.rank)), "], ", words));
    }
  }
  if (workspace.data() != nullptr) {
    const std::string words =
        objection(reinterpret_cast<u64>(workspace.data()), workspace.span_bytes());
    if (!words.empty()) {
      throw InputError(concat("the workspace, ", workspace.describe(), ", ", words));
    }
  }
}

/// Runs a program on the host's memory, and on the simulator's as far as the arguments lie in it.
Verdict run_on_host(const Program& program, std::span<const ir::ArgumentValue> arguments,
                    const SimulatorOptions& options);

class LoadedProgram {
 public:
  LoadedProgram(Program program, int sm_count)
      : program_(std::move(program)), capacity_(ir::modelled_capacity(program_, sm_count)) {}
  LoadedProgram(const LoadedProgram&) = delete;
  LoadedProgram& operator=(const LoadedProgram&) = delete;
  virtual ~LoadedProgram() = default;

  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] const ir::Capacity& capacity() const { return capacity_; }

  virtual void launch(const LaunchOptions& options,
                      std::span<const ir::ArgumentValue> arguments) const = 0;
  [[nodiscard]] virtual std::vector<std::string> warnings() const = 0;

 protected:
  /// Replaces the model's answer with the driver's.
  void set_fitting_clusters(std::size_t kernel, i64 fitting) {
    capacity_.resident_clusters.at(kernel) =
        ir::resident_clusters(program_.kernels.at(kernel), capacity_.sm_count, fitting);
  }

  void drop_operations() {
    for (ir::Kernel& kernel : program_.kernels) {
      kernel = {.name = kernel.name,
                .block_size = kernel.block_size,
                .cluster_size = kernel.cluster_size,
                .blocks_per_sm = kernel.blocks_per_sm};
    }
    program_.locations = {};
  }

 private:
  Program program_;
  ir::Capacity capacity_;
};

/// Evenly spaced runs of bytes that do not overlap.
struct Rows {
  std::byte* first = nullptr;
  i64 width = 0;
  i64 count = 1;
  i64 pitch = 0;
};

struct DeviceFacts {
  std::string name;
  Target target;
  std::string driver_version;  ///< empty for the simulator
  std::string fallback_reason;
};

class Backend {
 public:
  explicit Backend(DeviceFacts facts);
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] const DeviceFacts& facts() const { return facts_; }
  [[nodiscard]] u64 id() const { return id_; }

  /// `purpose` is for the message of an `OutOfMemory`.
  [[nodiscard]] virtual std::shared_ptr<void> allocate(i64 bytes,
                                                       const std::string& purpose) const = 0;

  /// Why work on `stream` cannot use the view's memory; empty if it can.
  [[nodiscard]] virtual std::string objection_to(const TensorView& view, Stream stream) const = 0;

  /// The simulator checks that no other stream may be writing what is about to be downloaded.
  virtual void check_download(const Rows& /*rows*/, Stream /*stream*/) const {}

  virtual void copy_in(void* to, const void* host, i64 bytes) const = 0;
  virtual void copy_out(void* host, const void* from, i64 bytes, Stream stream) const = 0;
  virtual void fill(const Rows& rows, u8 byte, Stream stream) const = 0;

  [[nodiscard]] virtual Executable load(Program program, const CompileOptions& options) const = 0;

  virtual void synchronize(Stream stream) const = 0;
  [[nodiscard]] virtual OwnedStream create_stream() const = 0;
  [[nodiscard]] virtual std::function<void(Stream)> capture(
      Stream stream, const std::function<void()>& work) const = 0;
  [[nodiscard]] virtual bool is_capturing(Stream stream) const = 0;
  [[nodiscard]] virtual std::vector<f64> time_each(
      Stream stream, std::span<const std::function<void()>> works) const = 0;

 private:
  DeviceFacts facts_;
  u64 id_;
};

std::shared_ptr<const Backend> make_simulator(const SimulatorOptions& options, const Target& target,
                                              std::string fallback_reason);

/// The machine shows no sign of a GPU, as opposed to having one that cannot be used.
class NoGpu : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

/// These throw a `DeviceError`. Only the last takes the GPU's context, for the life of the process.
int count_gpus();
DeviceFacts describe_gpu(int ordinal);
std::shared_ptr<const Backend> open_gpu(int ordinal);

}  // namespace cubist::detail
