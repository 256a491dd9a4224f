module;
#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.runtime;

import cubist.ir;
import :allocations;
import :backend;

namespace cubist {
namespace {

using detail::Backend;
using detail::concat;
using detail::join;

/// The names of the features of `needed` that `offered` lacks; empty if there are none.
std::string missing_features(const Target& needed, const Target& offered) {
  std::vector<std::string_view> names;
  for (u32 missing = needed.features & ~offered.features; missing != 0; missing &= missing - 1) {
    const auto feature = static_cast<Feature>(std::countr_zero(missing));
    if (!offered.has(feature)) {
      names.push_back(name_of(feature));
    }
  }
  return join(names);
}

/// Why a GPU will not do; empty if it will.
std::string objection(const detail::DeviceFacts& gpu, const Target& needed) {
  const std::string name = concat(gpu.name, " (", name_of(gpu.target), ")");
  if (const std::string missing = missing_features(needed, gpu.target); !missing.empty()) {
    return concat(name, " lacks ", missing);
  }
  if (gpu.target.shared_bytes < needed.shared_bytes) {
    return concat(name, " has ", gpu.target.shared_bytes, " bytes of shared memory a block, and ",
                  needed.shared_bytes, " are needed");
  }
  return {};
}

std::shared_ptr<const Backend> best_backend(const Target& needed, const Target& simulated) {
  std::vector<std::string> reasons;
  std::shared_ptr<const Backend> gpu;
  int gpus = 1;
  for (int ordinal = 0; ordinal < gpus && gpu == nullptr; ++ordinal) {
    try {
      gpus = detail::count_gpus();
      if (std::string reason = objection(detail::describe_gpu(ordinal), needed); reason.empty()) {
        gpu = detail::open_gpu(ordinal);
      } else {
        reasons.push_back(std::move(reason));
      }
    } catch (const detail::NoGpu& error) {
      return detail::make_simulator({}, simulated, error.what());
    } catch (const DeviceError& error) {
      reasons.emplace_back(error.what());
    }
  }
  if (!reasons.empty()) {
    detail::warn_once(concat("Device::best() chose ",
                             gpu != nullptr ? gpu->facts().name : "the simulator, on the CPU",
                             ", because ", join(reasons, "; ")));
  }
  return gpu != nullptr ? gpu : detail::make_simulator({}, simulated, join(reasons, "; "));
}

/// A program for a richer target still loads if it uses nothing that the device lacks.
void fit_to_device(Program& program, const detail::DeviceFacts& device) {
  const Target& target = device.target;
  const std::string missing = missing_features(program.target, target);
  if (missing.empty() && program.target.compute_capability <= target.compute_capability &&
      program.target.shared_bytes <= target.shared_bytes) {
    return;
  }
  const Target original = std::exchange(program.target, target);
  try {
    ir::verify(program);
  } catch (const ExpansionError& error) {
    throw DeviceError(concat("'", program.name, "' was expanded for ", name_of(original),
                             " and cannot run on ", device.name, " (", name_of(target), ")",
                             missing.empty() ? "" : ", which lacks ", missing, ": ", error.what()));
  }
}

/// The axis along which `view` takes its longest step; -1 if it takes none.
int widest_axis(const TensorView& view) {
  int widest = -1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.extent(axis) > 1 && (widest < 0 || view.stride(axis) > view.stride(widest))) {
      widest = axis;
    }
  }
  return widest;
}

/// Gathers on the host, through pieces small enough that a sparse view costs little memory.
void download_pieces(const Backend& backend, const TensorView& view, const TensorView& host,
                     Stream stream) {
  constexpr i64 largest_piece = i64{64} << 20;
  constexpr i64 cheaper_than_a_call = i64{256} << 10;
  const i64 span = view.span_bytes();
  if (view.is_dense() && host.is_dense()) {
    backend.copy_out(host.data(), view.data(), span, stream);
  } else if (span <= largest_piece &&
             span / 16 <= std::max(view.size_bytes(), cheaper_than_a_call / 16)) {
    std::vector<std::byte> piece(span);
    backend.copy_out(piece.data(), view.data(), span, stream);
    copy_on_host(host, TensorView(piece.data(), view.dtype(), view.extents(), view.strides()));
  } else {
    const int axis = widest_axis(view);
    const i64 half = view.extent(axis) / 2;
    const i64 rest = view.extent(axis) - half;
    download_pieces(backend, view.slice(axis, 0, half), host.slice(axis, 0, half), stream);
    download_pieces(backend, view.slice(axis, half, rest), host.slice(axis, half, rest), stream);
  }
}

struct ByteAxis {
  i64 extent = 1;
  i64 step = 0;
};

/// The bytes of a view as the fewest axes, by rising step. The first is contiguous.
std::vector<ByteAxis> byte_axes(const TensorView& view) {
  const int size = size_of(view.dtype());
  std::vector<ByteAxis> axes;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.extent(axis) > 1 && view.stride(axis) != 0) {
      axes.push_back({view.extent(axis), view.stride(axis) * size});
    }
  }
  std::ranges::sort(axes, {}, &ByteAxis::step);

  std::vector<ByteAxis> merged{{size, 1}};
  for (const ByteAxis& axis : axes) {
    ByteAxis& inner = merged.back();
    if (axis.step % inner.step == 0 && axis.step / inner.step <= inner.extent) {
      inner.extent += (axis.extent - 1) * (axis.step / inner.step);
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

template <class Visit>
void visit_rows(std::byte* first, std::span<const ByteAxis> axes, const Visit& visit) {
  const ByteAxis outer = axes.back();
  if (axes.size() == 1) {
    visit({.first = first, .width = outer.extent});
  } else if (axes.size() == 2) {
    visit({first, axes[0].extent, outer.extent, outer.step});
  } else {
    for (i64 i = 0; i < outer.extent; ++i) {
      visit_rows(first + (i * outer.step), axes.first(axes.size() - 1), visit);
    }
  }
}

void check_address(const TensorView& view) {
  if (view.data() == nullptr && view.size() != 0) {
    throw InputError(concat(view.describe(), " is not empty, but its address is null"));
  }
}

void check_on_device(const Backend& backend, std::string_view action, const TensorView& view,
                     Stream stream) {
  if (const std::string words = backend.objection_to(view, stream); !words.empty()) {
    throw InputError(concat("cannot ", action, " ", view.describe(), ": it ", words));
  }
}

void check_writable(std::string_view action, const TensorView& view) {
  if (view.is_read_only()) {
    throw InputError(concat("cannot ", action, " ", view.describe(), ", which is read-only"));
  }
}

/// Collects what this thread's launches and fills refer to, while it lives.
class CaptureScope {
 public:
  explicit CaptureScope(detail::Captured& captured)
      : outer_(std::exchange(detail::current_capture(), &captured)) {}
  CaptureScope(const CaptureScope&) = delete;
  CaptureScope& operator=(const CaptureScope&) = delete;
  ~CaptureScope() { detail::current_capture() = outer_; }

 private:
  detail::Captured* outer_;
};

u64 next_device_id() {
  static std::atomic<u64> count = 0;
  return ++count;
}

}  // namespace

detail::Backend::Backend(DeviceFacts facts) : facts_(std::move(facts)), id_(next_device_id()) {}

Device Device::best(std::initializer_list<Feature> needed) {
  Target least;
  for (const Feature feature : needed) {
    least = least.with(feature);
  }
  return Device(best_backend(least, sm_90a));
}

Device Device::best(const Target& needed) {
  return Device(best_backend(needed, needed));
}

Device Device::cuda(int ordinal) {
  return Device(detail::open_gpu(ordinal));
}

Device Device::simulator(const SimulatorOptions& options, const Target& target) {
  return Device(detail::make_simulator(options, target, {}));
}

const std::string& Device::name() const {
  return backend_->facts().name;
}

const Target& Device::target() const {
  return backend_->facts().target;
}

bool Device::is_simulator() const {
  return backend_->facts().driver_version.empty();
}

std::string Device::driver_version() const {
  return backend_->facts().driver_version;
}

const std::string& Device::fallback_reason() const {
  return backend_->facts().fallback_reason;
}

u64 Device::id() const {
  return backend_->id();
}

Tensor Device::allocate(DType dtype, const Extents& extents) const {
  const TensorView shape(nullptr, dtype, extents);
  if (shape.size() == 0) {
    return {shape, nullptr};
  }
  const std::shared_ptr<void> memory = backend_->allocate(shape.size_bytes(), shape.describe());
  return {TensorView(memory.get(), dtype, extents), memory};
}

Tensor Device::upload(const TensorView& host) const {
  check_address(host);
  detail::check_on_host(host);
  const auto size = static_cast<std::size_t>(host.size_bytes());
  if (host.is_dense()) {
    return upload_bytes({static_cast<const std::byte*>(host.data()), size}, host.dtype(),
                        host.extents());
  }
  std::vector<std::byte> dense(size);
  copy_on_host(TensorView(dense.data(), host.dtype(), host.extents()), host);
  return upload_bytes(dense, host.dtype(), host.extents());
}

Tensor Device::upload_bytes(std::span<const std::byte> bytes, DType dtype,
                            const Extents& extents) const {
  const TensorView shape(nullptr, dtype, extents);
  if (std::cmp_not_equal(bytes.size(), shape.size_bytes())) {
    throw InputError(concat("cannot upload ", bytes.size(), " bytes as ", shape.describe(),
                            ", which has ", shape.size(), " elements in ", shape.size_bytes(),
                            " bytes"));
  }
  Tensor tensor = allocate(dtype, extents);
  if (!bytes.empty()) {
    backend_->copy_in(tensor.data(), bytes.data(), shape.size_bytes());
  }
  return tensor;
}

void Device::download(const TensorView& view, const TensorView& host, Stream stream) const {
  if (view.dtype() != host.dtype() || view.extents() != host.extents()) {
    throw InputError(concat("cannot download ", view.describe(), " as ", host.describe()));
  }
  check_address(view);
  check_address(host);
  check_writable("download to", host);
  if (view.size() == 0) {
    synchronize(stream);
    return;
  }
  detail::check_on_host(host);
  if (!is_simulator()) {
    check_on_device(*backend_, "download", view, stream);
  } else {
    detail::check_on_host(view);  // Any host memory will do, as for `simulate`.
    visit_rows(static_cast<std::byte*>(view.data()), byte_axes(view),
               [&](const detail::Rows& rows) { backend_->check_download(rows, stream); });
  }
  download_pieces(*backend_, view, host, stream);
}

std::vector<std::byte> Device::download_bytes(const TensorView& view, Stream stream) const {
  std::vector<std::byte> bytes(view.size_bytes());
  download(view, TensorView(bytes.data(), view.dtype(), view.extents()), stream);
  return bytes;
}

void Device::fill_bytes(const TensorView& view, u8 byte, Stream stream) const {
  check_address(view);
  check_writable("fill", view);
  if (view.size() == 0) {
    return;
  }
  check_on_device(*backend_, "fill", view, stream);
  visit_rows(static_cast<std::byte*>(view.data()), byte_axes(view),
             [&](const detail::Rows& rows) { backend_->fill(rows, byte, stream); });
  if (detail::Captured* const captured = detail::current_capture()) {
    captured->keep(view);
  }
}

Executable Device::load(Program program, const CompileOptions& options) const {
  fit_to_device(program, backend_->facts());
  return backend_->load(std::move(program), options);
}

void Device::synchronize(Stream stream) const {
  backend_->synchronize(stream);
}

OwnedStream Device::create_stream() const {
  return backend_->create_stream();
}

std::function<void(Stream)> Device::capture(Stream stream, const std::function<void()>& work,
                                            const CaptureOptions& options) const {
  struct Graph {
    detail::Captured captured;
    std::function<void(Stream)> replay;  // last, so that it goes first
  };
  const auto graph = std::make_shared<Graph>();
  graph->captured.keeps_memory = options.keeps_memory;
  const CaptureScope scope(graph->captured);
  graph->replay = backend_->capture(stream, work);
  return [graph](Stream target) { graph->replay(target); };
}

bool Device::is_capturing(Stream stream) const {
  return backend_->is_capturing(stream);
}

f64 Device::time(Stream stream, const std::function<void()>& work) const {
  return time_each(stream, {&work, 1}).front();
}

std::vector<f64> Device::time_each(Stream stream,
                                   std::span<const std::function<void()>> works) const {
  return backend_->time_each(stream, works);
}

}  // namespace cubist
