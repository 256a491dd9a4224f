module;
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.graph;

namespace cubist {
namespace {

using graphs::Lifetime;
using graphs::reject;

/// Where the temporaries lie in one allocation.
struct Arena {
  std::map<int, i64> offsets;  ///< by buffer
  i64 bytes = 0;
};

/// Each temporary takes the lowest gap among those that are alive when it is first written.
Arena plan_arena(const Dag& dag, const std::vector<Lifetime>& lives) {
  constexpr i64 alignment = 256;
  std::vector<int> order;
  for (int index = 0; index < std::ssize(lives); ++index) {
    if (dag.buffers()[index].kind == DagBuffer::Kind::temporary && lives[index].is_used()) {
      order.push_back(index);
    }
  }
  std::ranges::stable_sort(order, {}, [&](int index) { return lives[index].first; });

  struct Tenant {
    i64 end;
    int last;
  };
  std::map<i64, Tenant> alive;
  Arena arena;
  for (const int index : order) {
    std::erase_if(alive, [&](const auto& each) { return each.second.last < lives[index].first; });
    const i64 bytes = std::max<i64>(dag.buffers()[index].view.span_bytes(), 1);
    i64 offset = 0;
    for (const auto& [start, tenant] : alive) {
      if (offset + bytes <= start) {
        break;
      }
      offset = ceil_div(tenant.end, alignment) * alignment;
    }
    alive.emplace(offset, Tenant{offset + bytes, lives[index].last});
    arena.offsets.emplace(index, offset);
    arena.bytes = std::max(arena.bytes, offset + bytes);
  }
  return arena;
}

std::byte* bytes_of(const TensorView& view) {
  return static_cast<std::byte*>(view.data());
}

void check_input(const DagBuffer& buffer, const TensorView& given) {
  if (given.dtype() != buffer.view.dtype() || given.extents() != buffer.view.extents()) {
    reject("the input '", buffer.name, "' is ", buffer.view.describe(), ", not ", given.describe());
  }
  if (!given.is_dense() || given.data() == nullptr ||
      reinterpret_cast<std::uintptr_t>(given.data()) % 16 != 0) {
    reject("the input '", buffer.name, "' must be dense, and start at a multiple of 16 bytes");
  }
}

}  // namespace

struct Executor::State {
  Device device;
  Dag dag;
  std::vector<std::byte*> addresses;  ///< of each buffer; null while it has no memory
  std::map<std::string, int> inputs;  ///< their buffers
  std::vector<Tensor> constants;
  Tensor temporaries;
  Tensor workspace;                   ///< shared, since the nodes run one after another
  std::map<int, Executable> kernels;  ///< by node
  std::optional<OwnedStream> capturing;
  std::function<void(Stream)> replay;  ///< for these addresses; last, as it refers to the rest

  void load_memory(const ParameterSource& parameters) {
    const graphs::Quantisations quantised = graphs::check_parameters(dag.parameters(), parameters);
    const std::vector<Lifetime> lives = graphs::lifetimes(dag);
    addresses.resize(lives.size());
    const Arena arena = plan_arena(dag, lives);
    temporaries = device.allocate(DType::u8, {arena.bytes});
    for (const auto& [index, offset] : arena.offsets) {
      addresses[index] = bytes_of(temporaries) + offset;
    }
    for (int index = 0; index < std::ssize(lives); ++index) {
      const DagBuffer& buffer = dag.buffers()[index];
      if (buffer.kind == DagBuffer::Kind::input) {
        inputs.emplace(buffer.name, index);
      } else if (buffer.kind == DagBuffer::Kind::constant && lives[index].is_used()) {
        const std::vector<std::byte> bytes = graphs::make_constant(buffer, parameters, quantised);
        constants.push_back(device.upload_bytes(bytes, DType::u8, {bytes.size()}));
        addresses[index] = bytes_of(constants.back());
      }
    }
  }

  void load_kernels() {
    i64 most = 0;
    for (int node = 0; node < dag.size(); ++node) {
      const ExecutableOp& op = dag[node];
      if (op.is_input) {
        continue;
      }
      const Executable& kernel = kernels.emplace(node, device.load(op.program)).first->second;
      try {
        most = std::max(most, kernel.workspace_bytes(op.arguments));
      } catch (const InputError& error) {
        reject("node ", node, " of the DAG, '", op.name.empty() ? op.kind : op.name,
               "': ", error.what());
      }
    }
    workspace = device.allocate(DType::u8, {most});
  }

  [[nodiscard]] TensorView placed(const TensorView& view) const {
    const int index = dag.buffer_of(view);
    if (addresses[index] == nullptr) {
      reject("'", dag.buffers()[index].name,
             "' has no memory: it is an input before the first run, or no kernel reads it");
    }
    return {addresses[index] + (bytes_of(view) - bytes_of(dag.buffers()[index].view)), view.dtype(),
            view.extents(), view.strides()};
  }

  /// A view that may outlive the executor.
  [[nodiscard]] TensorView shared(const TensorView& view) const {
    const auto memory = std::make_shared<std::vector<TensorView>>(1, temporaries);
    if (dag.buffers()[dag.buffer_of(view)].kind == DagBuffer::Kind::constant) {
      memory->assign(constants.begin(), constants.end());
    }
    return Tensor{placed(view), memory}.view();
  }

  void bind(const NamedTensors& given) {
    for (const auto& [name, view] : given) {
      if (!inputs.contains(name)) {
        reject("the graph has no input '", name, "'");
      }
    }
    for (const auto& [name, index] : inputs) {
      if (!given.contains(name)) {
        reject("the input '", name, "' is missing");
      }
      const TensorView& view = given.at(name);
      check_input(dag.buffers()[index], view);
      if (std::less{}(bytes_of(view), bytes_of(temporaries) + temporaries.size()) &&
          std::less{}(bytes_of(temporaries), bytes_of(view) + view.size_bytes())) {
        reject("the input '", name, "' lies in memory that the run overwrites; copy it first");
      }
    }
    for (const auto& [name, index] : inputs) {
      std::byte* const address = bytes_of(given.at(name));
      if (std::exchange(addresses[index], address) != address) {
        replay = nullptr;
      }
    }
  }

  void launch_all(Stream stream) const {
    for (const auto& [node, kernel] : kernels) {
      std::vector<KernelArgument> arguments = dag[node].arguments;
      for (KernelArgument& argument : arguments) {
        if (argument.is_tensor) {
          argument.tensor = placed(argument.tensor);
        }
      }
      kernel.launch({.stream = stream, .workspace = workspace}, arguments);
    }
  }
};

Executor::Executor(const Device& device, Dag dag, const ParameterSource& parameters)
    : state_(std::make_unique<State>(State{.device = device, .dag = std::move(dag)})) {
  state_->load_memory(parameters);
  state_->load_kernels();
  if (!device.is_simulator()) {
    state_->capturing = device.create_stream();
  }
}

Executor::Executor(Executor&&) noexcept = default;
Executor& Executor::operator=(Executor&&) noexcept = default;
Executor::~Executor() = default;

void Executor::run(const NamedTensors& inputs, Stream stream) {
  State& state = *state_;
  state.bind(inputs);
  if (!state.capturing || state.device.is_capturing(stream)) {
    state.launch_all(stream);
    return;
  }
  if (!state.replay) {
    // An input that was freed and made again at the same address needs no new capture.
    state.replay = state.device.capture(
        *state.capturing, [&] { state.launch_all(*state.capturing); }, {.keeps_memory = false});
  }
  state.replay(stream);
}

TensorView Executor::output(const std::string& name) const {
  if (!dag().outputs().contains(name)) {
    reject("the graph has no output '", name, "'");
  }
  return state_->shared(dag().outputs().at(name));
}

TensorView Executor::resolve(const TensorView& placeholder) const {
  const DagBuffer& buffer = dag().buffers()[dag().buffer_of(placeholder)];
  if (buffer.kind == DagBuffer::Kind::temporary && !buffer.is_kept) {
    reject("the memory of that ", placeholder.describe(),
           " is reused; make it an output, or lower the graph for training");
  }
  return state_->shared(placeholder);
}

i64 Executor::temporary_bytes() const {
  return state_->temporaries.size();
}

const Dag& Executor::dag() const {
  return state_->dag;
}

}  // namespace cubist
