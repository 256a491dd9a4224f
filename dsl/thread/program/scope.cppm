module;
#include <array>
#include <concepts>
#include <initializer_list>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

export module cubist.thread:scope;

import cubist.base;
import :any_tensor;
import :barriers;
import :bundle;
import :call_site;
import :control;
import :size;
import :staged;
import :tensor;
import :value;

export namespace cubist {

/// What a kernel is expanded against. It always records into the innermost open block of the
/// thread's current expansion, so a lambda may capture it freely.
class Scope {
 public:
  /// For helpers that are not handed one.
  static Scope& current();

  [[nodiscard]] const Target& target() const;

  /// Of the device that the program is launched on.
  [[nodiscard]] Size sm_count() const;

  /// How many of this kernel's clusters, or blocks if it has none, that device runs at once, with
  /// at most `blocks_per_sm()` blocks on an SM. In a grid of no more, all can wait for each other.
  [[nodiscard]] Size resident_clusters() const;

  /// Refuses, at expansion or at launch, unless `condition` holds. "{}" stands for each value.
  template <std::convertible_to<Size>... Values>
  void require(const Condition& condition, const LocatedText& message, const Values&... values) {
    const CallSite site{message.here};
    detail::require(condition, message.text, {values...});
  }

  // ---- The launch ----

  /// For a program of several kernels, which run in order. They share arguments and workspace.
  void kernel(const std::string& name, detail::Body body, Here here = {});

  /// Any number of axes, of any extent; the first varies fastest. With no `threads`, roles give it.
  void grid(std::initializer_list<Size> blocks, int threads = 0, Here here = {});
  void grid(const Size& blocks, int threads = 0, Here here = {});
  void set_block_size(int threads, Here here = {});

  /// Groups neighbouring blocks into clusters.
  void set_cluster_size(int blocks, Here here = {});

  /// Caps each thread's registers so that this many blocks fit on an SM.
  void set_blocks_per_sm(int blocks, Here here = {});

  /// Lets the kernel start while the stream's previous one ends, and waits here for that one.
  /// Touch no global memory before it. A target that cannot overlap kernels records nothing.
  void wait_for_previous_kernel(Here here = {});

  /// Lets the next kernel start, if it waits as above.
  void release_next_kernel(Here here = {});

  // ---- Position ----

  /// This thread's index within its block.
  [[nodiscard]] Value<i32> thread_index(Here here = {}) const;

  /// This thread's index within its warp, from 0 to 31.
  [[nodiscard]] Value<i32> lane(Here here = {}) const;

  /// Within the block. The device compiler knows it to be the same in all lanes.
  [[nodiscard]] Value<i32> warp(Here here = {}) const;

  /// This block's index along one axis of the grid.
  [[nodiscard]] Value<i32> block_index(int axis = 0, Here here = {}) const;

  /// The grid's extent along one axis.
  [[nodiscard]] Size block_count(int axis = 0, Here here = {}) const;

  /// The number of threads in a block.
  [[nodiscard]] int block_size(Here here = {}) const;

  [[nodiscard]] int cluster_size() const;
  [[nodiscard]] int blocks_per_sm() const;

  /// This block's index within its cluster.
  [[nodiscard]] Value<i32> cluster_rank(Here here = {}) const;

  [[nodiscard]] Value<i32> cluster_index(Here here = {}) const;

  /// Among all threads of the grid. As an i32, it refuses a launch of 2^31 threads or more.
  template <class T = i32>
    requires std::same_as<T, i32> || std::same_as<T, i64>
  [[nodiscard]] Value<T> global_index(Here here = {}) const {
    return Value<T>{global_index_as(dtype_of<T>, here)};
  }

  /// The number of threads in the whole grid.
  [[nodiscard]] Size global_size(Here here = {}) const;

  // ---- Control flow ----

  /// A branch that the device takes. `if_true` runs once on the host, to record its code.
  template <std::invocable Then>
  void if_(const Value<bool>& condition, const Then& if_true, Here here = {}) {
    static_assert(std::is_void_v<std::invoke_result_t<Then>>,
                  "an if_ that gives a value needs an else");
    detail::branch(condition, if_true, here);
  }

  /// Gives what its arms return, if they return anything.
  template <std::invocable Then, std::invocable Else>
  decltype(auto) if_(const Value<bool>& condition, const Then& if_true, const Else& if_false,
                     Here here = {}) {
    if constexpr (std::is_void_v<std::invoke_result_t<Then>>) {
      detail::branch(condition, if_true, if_false, here);
    } else if constexpr (detail::GivesPromoted<Then> || detail::GivesPromoted<Else>) {
      return detail::branch_with_promoted(condition, if_true, if_false, here);
    } else {
      return detail::branch_with_value(condition, if_true, if_false, here);
    }
  }

  /// Takes `case_(label, body)` for each label, then the default's body, which a switch that gives
  /// no value may leave out.
  template <class Body, class... Rest>
  decltype(auto) switch_(const Index& selector, const Case<Body>& first, const Rest&... rest) {
    const detail::SwitchMark mark;
    const bool repeats = (detail::has_label(rest, first.label) || ...);
    const Value<bool> chosen = matches(selector, first.label, repeats);
    if constexpr (sizeof...(Rest) == 0) {
      return if_(chosen, first.body, selector.here);
    } else if constexpr ((std::invocable<Rest> && ...)) {
      return if_(chosen, first.body, rest..., selector.here);
    } else {
      const auto try_rest = [&] { return switch_(selector, rest...); };
      return if_(chosen, first.body, try_rest, selector.here);
    }
  }

  /// `first && second()`: the second runs only where the first is true.
  template <std::invocable Second>
  Value<bool> and_then(const Value<bool>& first, const Second& second, Here here = {}) {
    const auto no = [] { return false; };
    return if_(first, second, no, here);
  }

  /// `first || second()`: the second runs only where the first is false.
  template <std::invocable Second>
  Value<bool> or_else(const Value<bool>& first, const Second& second, Here here = {}) {
    const auto yes = [] { return true; };
    return if_(first, yes, second, here);
  }

  /// From `start` while below `stop`, by a positive `step`.
  template <Integer T = i32>
  Range<T> range(const Value<std::type_identity_t<T>>& start,
                 const Value<std::type_identity_t<T>>& stop,
                 const Value<std::type_identity_t<T>>& step = 1, Here here = {}) {
    return {{.start = start.any(), .stop = stop.any(), .step = step.any(), .here = here}, {}};
  }

  template <Integer T = i32>
  Range<T> range(const Value<std::type_identity_t<T>>& stop, Here here = {}) {
    return range<T>(0, stop, 1, here);
  }

  /// A loop on the device, which evaluates `condition` before each iteration.
  void while_(FunctionRef<Value<bool>()> condition, detail::Body body, Here here = {});

  /// Repeats until a `break_`.
  void loop(detail::Body body, Here here = {});
  void break_(Here here = {});
  void continue_(Here here = {});

  /// Ends this thread.
  void return_(Here here = {});

  // ---- Memory ----

  /// A row-major array in the block's shared memory, aligned to 128 bytes and not yet written.
  template <Scalar T, std::convertible_to<i64>... Extents>
  InOut<T, sizeof...(Extents)> shared(const LocatedText& name, Extents... extents) {
    return aligned_shared<T>(name, 128, extents...);
  }

  template <Scalar T, std::convertible_to<i64>... Extents>
  InOut<T, sizeof...(Extents)> aligned_shared(const LocatedText& name, int alignment,
                                              Extents... extents) {
    return InOut<T, sizeof...(Extents)>{
        allocate_shared(name, dtype_of<T>, {extents...}, alignment)};
  }

  /// An array in each thread, not yet written. It stays in registers if its indices are constants.
  template <Scalar T, std::convertible_to<i64>... Extents>
  InOut<T, sizeof...(Extents)> local(const LocatedText& name, Extents... extents) {
    return InOut<T, sizeof...(Extents)>{allocate_local(name, dtype_of<T>, {extents...})};
  }

  /// A table that is compiled into the kernel.
  template <class Container, Scalar T = Container::value_type>
  In<T> constant(const LocatedText& name, const Container& elements) {
    std::vector<u64> bits;
    bits.reserve(elements.size());
    for (const T element : elements) {
      bits.push_back(to_bits(element));
    }
    return In<T>{allocate_constant(name, dtype_of<T>, bits)};
  }

  /// Global memory that lives from the program's first kernel to its last, not yet written.
  template <Scalar T, std::convertible_to<Size>... Extents>
  InOut<T, sizeof...(Extents)> workspace(const LocatedText& name, const Extents&... extents) {
    return InOut<T, sizeof...(Extents)>{allocate_workspace(name, dtype_of<T>, {extents...}, false)};
  }

  template <Scalar T, std::convertible_to<Size>... Extents>
  InOut<T, sizeof...(Extents)> zeroed_workspace(const LocatedText& name,
                                                const Extents&... extents) {
    return InOut<T, sizeof...(Extents)>{allocate_workspace(name, dtype_of<T>, {extents...}, true)};
  }

  // ---- Synchronisation ----

  /// Waits for the warp's lanes, like CUDA's `__syncwarp`.
  void sync_warp(Here here = {});

  /// Waits for the block's threads, like CUDA's `__syncthreads`.
  void sync_block(Here here = {});

  /// The same as `sync_block` in a kernel without clusters.
  void sync_cluster(Here here = {});

  /// The two halves of `sync_cluster`. A relaxed arrival publishes no stores.
  void cluster_arrive(MemoryOrder order = MemoryOrder::release, Here here = {});
  void cluster_wait(Here here = {});

  /// `count` hardware barriers, each for `threads` threads in whole warps. A block has fifteen.
  NamedBarriers named_barriers(int count, int threads, Here here = {});
  NamedBarrier named_barrier(int threads, Here here = {});

  /// mbarriers that are initialised, and visible to the whole cluster, when the kernel starts.
  MBarriers mbarriers(const LocatedText& name, int count, int arrivals);
  MBarrier mbarrier(const LocatedText& name, int arrivals) {
    return mbarriers(name, 1, arrivals)[0];
  }

  /// Gives registers back to the block's pool, or waits to take them. A whole warpgroup calls it.
  void shrink_registers(int count, Here here = {});
  void grow_registers(int count, Here here = {});

  // ---- Debugging ----

  /// Prints a line from each thread that gets here. "{}" stands for each value, size or number.
  template <class... Values>
  void print(const LocatedText& format, const Values&... values) {
    const CallSite site{format.here};
    print_values(format.text, {printable(values)...});
  }

  /// Traps on the GPU, and is a report on the simulator, where `condition` is false.
  void assert_(const Value<bool>& condition, const LocatedText& message);

  /// For the DSL's own use.
  static detail::AnyTensor allocate_shared(const LocatedText& name, DType type,
                                           const std::vector<Size>& extents, int alignment);
  static void print_values(const std::string& format, const std::vector<detail::AnyValue>& values);

 private:
  Scope() = default;

  template <class X>
  static detail::AnyValue printable(const X& x) {
    if constexpr (detail::StagedScalar<X>) {
      return x.read().any();
    } else if constexpr (Scalar<X>) {
      return Value<X>{x}.any();
    } else {
      static_assert(std::convertible_to<X, Size>,
                    "print takes scalars and sizes: print a line's elements, or call print_tile");
      return Value<i64>{x}.any();
    }
  }

  static Value<bool> matches(const Index& selector, i64 label, bool repeats);
  [[nodiscard]] detail::AnyValue global_index_as(DType type, Here here) const;

  static detail::AnyTensor allocate_local(const LocatedText& name, DType type,
                                          const std::vector<Size>& extents);
  static detail::AnyTensor allocate_constant(const LocatedText& name, DType type,
                                             const std::vector<u64>& bits);
  static detail::AnyTensor allocate_workspace(const LocatedText& name, DType type,
                                              const std::vector<Size>& extents, bool zeroed);
};

}  // namespace cubist
