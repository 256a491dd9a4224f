// Every opcode, in every variant, reaches a cubin through both compilers on each target.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <vector>

import cubist.testing.sketch;

namespace {

using namespace cubist;
using namespace cubist::testing;
using ir::MemoryAccess;
using ir::Opcode;
using ir::Space;

/// The enumerators from `first` to `last`.
template <class Enum>
std::vector<Enum> all(Enum first, Enum last) {
  std::vector<Enum> values;
  for (auto i = ir::index(first); i <= ir::index(last); ++i) {
    values.push_back(static_cast<Enum>(i));
  }
  return values;
}

void add_numbers(Sketch& s, DType type) {
  const Value a = s.unknown(type);
  const Value b = s.unknown(type);
  std::vector<Opcode> binary{Opcode::add, Opcode::subtract, Opcode::multiply, Opcode::min,
                             Opcode::max};
  std::vector<Opcode> unary{Opcode::negate, Opcode::abs};
  if (!is_pair(type)) {
    binary.insert(binary.end(), {Opcode::divide, Opcode::remainder});
    for (const Opcode opcode : all(Opcode::equal, Opcode::less_equal)) {
      s.keep(s.make(opcode, DType::boolean, {a, b}));
    }
  }
  if (is_integer(type)) {
    binary.insert(binary.end(), {Opcode::multiply_high, Opcode::add_saturate,
                                 Opcode::subtract_saturate, Opcode::bit_and, Opcode::bit_or,
                                 Opcode::bit_xor, Opcode::shift_left, Opcode::shift_right});
    unary.insert(unary.end(),
                 {Opcode::bit_not, Opcode::popcount, Opcode::leading_zeros, Opcode::bit_reverse});
    s.keep(s.make(Opcode::checked_index, type, {a, b}, ir::Text{"axis 0 of x"}));
  } else {
    s.keep(s.compute(Opcode::fma, {a, b, a}));
  }
  for (const Opcode opcode : binary) {
    s.keep(s.compute(opcode, {a, b}));
    s.keep(s.compute(opcode, {a, s.constant(type, encode(type, 3))}));
  }
  for (const Opcode opcode : unary) {
    s.keep(s.compute(opcode, {a}));
  }
}

void add_conversions(Sketch& s, DType from) {
  const Value value = s.unknown(from);
  s.keep(s.compute(Opcode::select, {s.unknown(DType::boolean), value, s.constant(from, 1)}));
  s.add(Opcode::print, {value}, ir::Text{"{}"});
  for (const DType to : all(DType::boolean, DType::bf16x2)) {
    if (!is_pair(from) && !is_pair(to)) {
      s.keep(s.make(Opcode::convert, to, {value}));
    }
    if (size_of(from) == size_of(to) && from != DType::boolean && to != DType::boolean) {
      s.keep(s.make(Opcode::bit_cast, to, {value}));
    }
  }
  if (is_pair(from)) {
    const Value low = s.make(Opcode::low_half, ir::half_of(from), {value});
    const Value high = s.make(Opcode::high_half, ir::half_of(from), {value});
    s.keep(s.make(Opcode::pack, from, {high, low}));
    s.keep(s.make(Opcode::pack, from, {s.unknown(DType::f32), s.unknown(DType::f32)}));
  }
}

void add_arithmetic(Sketch& s) {
  for (const DType type : all(DType::boolean, DType::bf16x2)) {
    add_conversions(s, type);
    if (type != DType::boolean && !is_storage_only(type)) {
      add_numbers(s, type);
    }
  }
  const Value flag = s.unknown(DType::boolean);
  for (const Opcode opcode : {Opcode::bit_and, Opcode::bit_or, Opcode::bit_xor, Opcode::equal}) {
    s.keep(s.compute(opcode, {s.compute(Opcode::bit_not, {flag}), s.unknown(DType::boolean)}));
  }
  s.keep(s.compute(Opcode::byte_permute, {s.unknown(DType::u32), s.word(1), s.word(0x5410)}));
  using ir::MathFunction;
  for (const MathFunction function : all(MathFunction::sqrt, MathFunction::fast_tanh)) {
    const bool takes_two = function >= MathFunction::pow && function <= MathFunction::hypot;
    for (const DType type : {DType::f32, DType::f64}) {
      if (type == DType::f32 || function < MathFunction::fast_exp2) {
        s.keep(s.make(Opcode::math, type, Values(takes_two ? 2 : 1, s.unknown(type)), function));
      }
    }
  }
}

void add_control_flow(Sketch& s) {
  for (const Opcode opcode : all(Opcode::thread_index, Opcode::cluster_rank)) {
    s.keep(s.make(opcode, DType::i32));
  }
  for (const DType type : all(DType::boolean, DType::bf16x2)) {
    const auto array = s.variable("array", type, 3);
    s.write(array, s.parameter(type), 1);
    s.keep(s.make(Opcode::read_variable, type, {s.unknown(DType::i32)}, array));
    const auto table = static_cast<ir::TableId>(s.kernel().tables.size());
    s.kernel().tables.push_back({.type = type, .elements = {0, encode(type, -1), 1}});
    s.keep(s.make(Opcode::read_table, type, {s.unknown(DType::i32)}, table));
  }
  for (const DType type : all(DType::i8, DType::u64)) {
    const auto body = [&](Value counter) {
      s.branch(s.unknown(DType::boolean), [&] { s.add(Opcode::continue_loop); });
      s.keep(counter);
    };
    s.for_loop({s.unknown(type), s.unknown(type), s.unknown(type)}, body, size_of(type) / 2);
  }
  s.loop([&] {
    s.branch(s.unknown(DType::boolean), [] {}, [&] { s.add(Opcode::break_loop); });
    s.branch(s.unknown(DType::boolean), [&] { s.add(Opcode::exit); }, [&] { s.keep(s.word(1)); });
  });
  s.add(Opcode::assertion, {s.unknown(DType::boolean)}, ir::Text{"it holds"});
  s.add(Opcode::promise, {s.unknown(DType::i32)}, ir::Promise{.factor = 8});
  s.keep(s.add(Opcode::inline_ptx, {s.integer(DType::i16, 2), s.integer(DType::i64, 3)},
               ir::InlinePtx{"{ cvt.u32.u16 %0, %2; mov.u32 %0, %laneid; mov.b64 %1, %3; }"},
               {DType::u32, DType::f64}));
}

void add_accesses(Sketch& s, Space space, Value address) {
  const auto copy = [&](DType type, std::size_t count, MemoryAccess from, MemoryAccess to) {
    from.space = to.space = space;
    Values values = s.add(Opcode::load, {address}, from, std::vector(count, type));
    values.insert(values.begin(), s.plus(address, 16));
    s.add(Opcode::store, values, to);
  };
  for (const DType type : all(DType::boolean, DType::bf16x2)) {
    for (std::size_t count = 1; count <= 4 && count * size_of(type) <= 16; count *= 2) {
      copy(type, count, {.read_only = space == Space::global}, {});
    }
  }
  for (const CacheHint cache : {CacheHint::evict_first, CacheHint::evict_last}) {
    copy(DType::f32, 4, {.cache = cache, .read_only = space == Space::global}, {.cache = cache});
  }
  for (const MemoryScope scope : all(MemoryScope::block, MemoryScope::system)) {
    for (const MemoryOrder order : all(MemoryOrder::relaxed, MemoryOrder::seq_cst)) {
      const bool is_two_way = order == MemoryOrder::relaxed || order == MemoryOrder::seq_cst;
      copy(DType::u32, 1, {.order = is_two_way ? order : MemoryOrder::acquire, .scope = scope},
           {.order = is_two_way ? order : MemoryOrder::release, .scope = scope});
      const MemoryAccess access{.space = space, .order = order, .scope = scope};
      s.keep(
          s.make(Opcode::atomic, DType::u32, {address, s.word(1)}, ir::Atomic{.access = access}));
      s.add(Opcode::fence, {}, access);
    }
  }
}

void add_atomics(Sketch& s, Space space, Value address) {
  const auto apply = [&](AtomicOp op, DType type, CacheHint cache) {
    Values operands(op == AtomicOp::compare_exchange ? 3 : 2, s.unknown(type));
    operands[0] = address;
    const MemoryAccess access{.space = space, .order = MemoryOrder::relaxed, .cache = cache};
    s.keep(s.make(Opcode::atomic, type, operands, ir::Atomic{op, access}));
    if (op < AtomicOp::exchange) {
      s.add(Opcode::atomic, operands, ir::Atomic{op, access});
    }
  };
  for (const AtomicOp op : all(AtomicOp::add, AtomicOp::compare_exchange)) {
    for (const DType type : {DType::i32, DType::u32, DType::i64, DType::u64}) {
      apply(op, type, type == DType::u32 ? CacheHint::evict_last : CacheHint::normal);
    }
  }
  for (const DType type : all(DType::f16, DType::bf16x2)) {
    if (type != DType::tf32) {
      for (const AtomicOp op : all(AtomicOp::add, AtomicOp::max)) {
        apply(op, type, CacheHint::normal);
      }
    }
  }
}

void add_barriers(Sketch& s, Value barrier) {
  for (const auto mode : all(ir::ShuffleMode::index, ir::ShuffleMode::butterfly)) {
    for (const DType type : {DType::i32, DType::f32, DType::bf16x2}) {
      s.keep(s.make(Opcode::shuffle, type, {s.unknown(type), s.index(1)}, mode));
    }
  }
  s.keep(s.make(Opcode::ballot, DType::u32, {s.unknown(DType::boolean)}));
  s.add(Opcode::warp_sync);
  s.add(Opcode::barrier_sync, {s.index(0)});
  s.add(Opcode::barrier_sync, {s.unknown(DType::i32), s.index(64)});
  s.add(Opcode::barrier_arrive, {s.index(2), s.index(64)});
  s.add(Opcode::mbarrier_init, {barrier, s.word(1)});
  for (const MemoryScope scope : {MemoryScope::block, MemoryScope::cluster}) {
    const MemoryAccess access{.scope = scope};
    s.add(Opcode::mbarrier_arrive, {barrier}, access);
    const Value token = s.make(Opcode::mbarrier_arrive, DType::u64, {barrier}, access);
    s.add(Opcode::mbarrier_wait_token, {barrier, token}, access);
    s.add(Opcode::mbarrier_wait, {barrier, s.word(1)}, access);
  }
  for (const int bytes : {4, 8, 16}) {
    s.add(Opcode::copy_async, {barrier, s.out, s.word(bytes)}, ir::AsyncCopy{bytes});
    s.add(Opcode::copy_async, {barrier, s.out, s.unknown(DType::u32)}, ir::AsyncCopy{bytes});
  }
  s.add(Opcode::copy_async_arrive, {barrier});
  s.add(Opcode::copy_async_commit);
  s.add(Opcode::copy_async_wait, {}, ir::GroupWait{1});
  s.add(Opcode::mbarrier_invalidate, {barrier});
}

void add_clusters(Sketch& s, Value shared) {
  const Value peer = s.make(Opcode::peer_address, DType::u32, {shared, s.index(1)});
  add_accesses(s, Space::cluster, peer);
  add_atomics(s, Space::cluster, peer);
  s.add(Opcode::mbarrier_init_fence);
  for (const MemoryOrder order : {MemoryOrder::relaxed, MemoryOrder::release}) {
    s.add(Opcode::cluster_arrive, {}, MemoryAccess{.order = order});
    s.add(Opcode::cluster_wait);
  }
  for (const MemoryScope scope : {MemoryScope::block, MemoryScope::cluster}) {
    for (const Space space : {Space::shared, Space::cluster}) {
      const MemoryAccess access{.space = space, .scope = scope};
      s.add(Opcode::mbarrier_arrive, {peer}, access);
      s.add(Opcode::mbarrier_expect, {peer, s.word(64)}, access);
      s.add(Opcode::mbarrier_arrive_expect, {peer, s.word(64)}, access);
    }
  }
}

void add_tensor_copies(Sketch& s, Value shared, std::size_t rank, bool im2col) {
  const int map = s.tensor_map("x", rank, im2col);
  const auto at = [&](Values operands) {
    operands.insert(operands.end(), rank, s.unknown(DType::i32));
    return operands;
  };
  s.add(Opcode::tensor_map_prefetch, {}, ir::TensorCopy{map});
  for (const CacheHint cache : all(CacheHint::normal, CacheHint::evict_last)) {
    const bool multicast = cache == CacheHint::evict_last;
    Values operands = at({shared, shared});
    operands.insert(operands.end(), (im2col ? rank - 2 : 0) + (multicast ? 1 : 0),
                    s.constant(DType::u16, 3));
    s.add(Opcode::tma_load, operands, ir::TensorCopy{map, multicast, cache});
    s.add(Opcode::tma_store, at({shared}), ir::TensorCopy{map, false, cache});
    s.add(Opcode::tma_prefetch, at({}), ir::TensorCopy{map, false, cache});
  }
  for (const AtomicOp op : all(AtomicOp::add, AtomicOp::bit_xor)) {
    s.add(Opcode::tma_store, at({shared}), ir::TensorCopy{.map = map, .reduction = op});
  }
}

void add_bulk_copies(Sketch& s, Value shared) {
  for (const Space space : all(Space::global, Space::cluster)) {
    s.add(Opcode::proxy_fence, {}, MemoryAccess{.space = space});
  }
  s.add(Opcode::bulk_load, {shared, s.out, s.word(64), shared});
  s.add(Opcode::bulk_store, {s.out, shared, s.word(64)});
  for (std::size_t rank = 1; rank <= 5; ++rank) {
    add_tensor_copies(s, shared, rank, false);
    if (rank >= 3) {
      add_tensor_copies(s, shared, rank, true);
    }
  }
  s.add(Opcode::bulk_commit);
  s.add(Opcode::bulk_wait, {}, ir::GroupWait{1, true});
  s.add(Opcode::bulk_wait, {}, ir::GroupWait{0, false});
}

std::vector<ir::MmaTypes> mma_types(const Target& target) {
  using enum DType;
  std::vector<ir::MmaTypes> types{{f16, f16}, {bf16, bf16}, {tf32, tf32}, {i8, i8},
                                  {i8, u8},   {u8, i8},     {u8, u8}};
  if (target.has(Feature::fp8_mma)) {
    types.insert(types.end(), {{e4m3, e4m3}, {e4m3, e5m2}, {e5m2, e4m3}, {e5m2, e5m2}});
  }
  return types;
}

void add_warp_matrices(Sketch& s, Value shared) {
  for (const std::size_t count : {1, 2, 4}) {
    for (const bool transposed : {false, true}) {
      const ir::MatrixMove move{transposed};
      Values values = s.add(Opcode::load_matrix, {shared}, move, std::vector(count, DType::u32));
      s.keep(values);
      values.insert(values.begin(), shared);
      if (s.program.target.has(Feature::stmatrix)) {
        s.add(Opcode::store_matrix, values, move);
      }
    }
  }
  for (const ir::MmaTypes types : mma_types(s.program.target)) {
    const DType sum = is_integer(types.a) ? DType::i32 : DType::f32;
    Values operands(6, s.unknown(DType::u32));
    operands.insert(operands.end(), 4, s.unknown(sum));
    s.keep(s.add(Opcode::mma_sync, operands, types, std::vector(4, sum)));
  }
}

void add_wgmma(Sketch& s) {
  s.add(Opcode::set_registers, {}, ir::RegisterBudget{200, false});
  s.add(Opcode::set_registers, {}, ir::RegisterBudget{232, true});
  const auto floats = s.variable("floats", DType::f32, 12);
  const auto integers = s.variable("integers", DType::i32, 12);
  const auto a = s.variable("a", DType::u32, 8);
  const Value descriptor = s.unknown(DType::u64);
  const Value accumulate = s.unknown(DType::boolean);
  s.add(Opcode::wgmma_fence);
  for (const ir::MmaTypes types : mma_types(s.program.target)) {
    for (const Major major : {Major::k, size_of(types.a) == 2 ? Major::mn : Major::k}) {
      ir::Wgmma mma{types, 16, {is_integer(types.a) ? integers : floats, 4}, {}, major, major};
      s.add(Opcode::wgmma, {descriptor, descriptor, accumulate}, mma);
      mma.a_registers = ir::Registers{a, 4};
      mma.a_major = Major::k;
      s.add(Opcode::wgmma, {descriptor, accumulate}, mma);
    }
  }
  s.add(Opcode::wgmma_commit);
  s.add(Opcode::wgmma_wait, {}, ir::GroupWait{});
  s.keep({s.read(floats, 4), s.read(integers, 4)});
}

void add_instructions(Sketch& s) {
  const Target& target = s.program.target;
  const Value shared = s.shared("buffer", 1024);
  for (const Space space : {Space::global, Space::shared}) {
    add_accesses(s, space, space == Space::global ? s.out : shared);
    add_atomics(s, space, space == Space::global ? s.out : shared);
  }
  add_barriers(s, shared);
  add_warp_matrices(s, shared);
  if (target.has(Feature::elect)) {
    s.keep(s.make(Opcode::elect, DType::boolean));
  }
  if (target.has(Feature::clusters)) {
    add_clusters(s, shared);
  }
  if (target.has(Feature::tma)) {
    add_bulk_copies(s, shared);
  }
}

/// A kernel of their own, since they change how loads are printed and registers allocated.
void add_scheduling(Sketch& s) {
  if (s.program.target.has(Feature::dependent_launch)) {
    s.add(Opcode::dependency_wait);
    s.add(Opcode::launch_dependents);
  }
  if (s.program.target.has(Feature::wgmma)) {
    add_wgmma(s);
  }
  add_control_flow(s);
}

void check_builds(const ir::Program& program, int wait_timeout_ms) {
  for (const Build& build : build_with_both(program, wait_timeout_ms)) {
    INFO(build.compiler << '\n' << build.log);
    CHECK(occurrences(build.log, "Compiling entry function") == std::ssize(program.kernels));
    CHECK(occurrences(build.log, "warning") == 0);
  }
}

}  // namespace

TEST_CASE("every opcode that a target has compiles with Clang and with NVRTC") {
  const Target target = GENERATE(sm_80, sm_89, sm_90a, sm_120);
  INFO(name_of(target));
  ir::Program program{.target = target};
  std::set<Opcode> used;
  for (const auto fill : {add_arithmetic, add_instructions, add_scheduling}) {
    Sketch s(target);
    fill(s);
    ir::walk(s.kernel().body,
             [&](const ir::Operation& operation) { used.insert(operation.opcode); });
    program.kernels.push_back(s.kernel());
    program.plan.launches.push_back(s.program.plan.launches.front());
  }
  for (const Opcode opcode : all(Opcode::add, Opcode::inline_ptx)) {
    INFO(ir::info(opcode).name);
    CHECK(used.contains(opcode) == target.has(ir::info(opcode).feature));
  }
  check_builds(program, 0);
}

TEST_CASE("every wait and check compiles with time-outs") {
  Sketch s(GENERATE(sm_80, sm_90a));
  const Value shared = s.shared("buffer", 1024);
  add_scheduling(s);
  add_barriers(s, shared);
  s.make(Opcode::checked_index, DType::i32, {s.unknown(DType::i32), s.index(2)}, ir::Text{"x"});
  if (s.program.target.has(Feature::clusters)) {
    s.add(Opcode::cluster_arrive, {}, MemoryAccess{.order = MemoryOrder::release});
    s.add(Opcode::cluster_wait);
  }
  check_builds(s.program, 100);
}
