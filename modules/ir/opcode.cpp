// The one table of operations.
//
// A word of a signature is a dtype, `_` for any type at all, or a class. Where a signature repeats
// a class, those values share one type. `?` marks an optional value and `*` any number of them.
// The verifier adds the rules that depend on attributes.
//
//   integer     i8 to u64               number      an integer, f16, bf16, f32 or f64
//   bits        an integer or a bool    comparable  a number or a bool
//   pair        f16x2 or bf16x2         lanes       a number or a pair
//   real        f32 or f64              floats      f16, bf16, f32, f64 or a pair
//   word        any 32-bit type         address     u32 or u64
//   any         any type
module;
#include <array>
#include <cstddef>
#include <string_view>

module cubist.ir;

namespace cubist::ir {
namespace {

using enum Effect;

constexpr std::array<OpcodeInfo, index(Opcode::inline_ptx) + 1> opcodes{{
    {Opcode::add, "add", "lanes lanes -> lanes", pure},
    {Opcode::subtract, "subtract", "lanes lanes -> lanes", pure},
    {Opcode::multiply, "multiply", "lanes lanes -> lanes", pure},
    {Opcode::divide, "divide", "number number -> number", pure},
    {Opcode::remainder, "remainder", "number number -> number", pure},
    {Opcode::min, "min", "lanes lanes -> lanes", pure},
    {Opcode::max, "max", "lanes lanes -> lanes", pure},
    {Opcode::negate, "negate", "lanes -> lanes", pure},
    {Opcode::abs, "abs", "lanes -> lanes", pure},
    {Opcode::fma, "fma", "floats floats floats -> floats", pure},
    {Opcode::multiply_high, "multiply_high", "integer integer -> integer", pure},
    {Opcode::add_saturate, "add_saturate", "integer integer -> integer", pure},
    {Opcode::subtract_saturate, "subtract_saturate", "integer integer -> integer", pure},
    {Opcode::bit_and, "bit_and", "bits bits -> bits", pure},
    {Opcode::bit_or, "bit_or", "bits bits -> bits", pure},
    {Opcode::bit_xor, "bit_xor", "bits bits -> bits", pure},
    {Opcode::bit_not, "bit_not", "bits -> bits", pure},
    {Opcode::shift_left, "shift_left", "integer integer -> integer", pure},
    {Opcode::shift_right, "shift_right", "integer integer -> integer", pure},
    {Opcode::popcount, "popcount", "integer -> integer", pure},
    {Opcode::leading_zeros, "leading_zeros", "integer -> integer", pure},
    {Opcode::bit_reverse, "bit_reverse", "integer -> integer", pure},
    {Opcode::byte_permute, "byte_permute", "u32 u32 u32 -> u32", pure},
    {Opcode::equal, "equal", "comparable comparable -> bool", pure},
    {Opcode::not_equal, "not_equal", "comparable comparable -> bool", pure},
    {Opcode::less, "less", "number number -> bool", pure},
    {Opcode::less_equal, "less_equal", "number number -> bool", pure},
    {Opcode::select, "select", "bool any any -> any", pure},
    {Opcode::convert, "convert", "_ -> _", pure},
    {Opcode::bit_cast, "bit_cast", "_ -> _", pure},
    {Opcode::pack, "pack", "any any -> pair", pure},
    {Opcode::low_half, "low_half", "pair -> _", pure},
    {Opcode::high_half, "high_half", "pair -> _", pure},
    {Opcode::math, "math", "real real? -> real", pure},

    {Opcode::thread_index, "thread_index", "-> i32", pure},
    {Opcode::block_index, "block_index", "-> i32", pure},
    {Opcode::block_size, "block_size", "-> i32", pure},
    {Opcode::block_count, "block_count", "-> i32", pure},
    {Opcode::cluster_rank, "cluster_rank", "-> i32", pure},

    {Opcode::checked_index, "checked_index", "integer integer -> integer", writes},

    {Opcode::declare, "declare", "->", writes},
    {Opcode::read_variable, "read_variable", "i32 -> _", reads},
    {Opcode::write_variable, "write_variable", "i32 _ ->", writes},
    {Opcode::read_table, "read_table", "i32 -> _", reads},

    {Opcode::branch, "branch", "bool ->", control},
    {Opcode::for_loop, "for_loop", "integer integer integer -> integer", control},
    {Opcode::loop, "loop", "->", control},
    {Opcode::break_loop, "break_loop", "->", control},
    {Opcode::continue_loop, "continue_loop", "->", control},
    {Opcode::exit, "exit", "->", control},

    {Opcode::shared_address, "shared_address", "-> u32", pure},
    {Opcode::peer_address, "peer_address", "u32 i32 -> u32", pure, Feature::clusters},
    {Opcode::load, "load", "address -> any any*", reads},
    {Opcode::store, "store", "address any any* ->", writes},
    {Opcode::atomic, "atomic", "address lanes lanes* -> lanes?", syncs},
    {Opcode::fence, "fence", "->", syncs},
    {Opcode::proxy_fence, "proxy_fence", "->", syncs, Feature::tma},

    {Opcode::shuffle, "shuffle", "word i32 -> word", syncs},
    {Opcode::ballot, "ballot", "bool -> u32", syncs},
    {Opcode::elect, "elect", "-> bool", syncs, Feature::elect},
    {Opcode::warp_sync, "warp_sync", "->", syncs},

    {Opcode::barrier_sync, "barrier_sync", "i32 i32? ->", syncs},
    {Opcode::barrier_arrive, "barrier_arrive", "i32 i32 ->", syncs},
    {Opcode::cluster_arrive, "cluster_arrive", "->", syncs, Feature::clusters},
    {Opcode::cluster_wait, "cluster_wait", "->", syncs, Feature::clusters},

    {Opcode::mbarrier_init, "mbarrier_init", "u32 u32 ->", writes},
    {Opcode::mbarrier_init_fence, "mbarrier_init_fence", "->", syncs, Feature::clusters},
    {Opcode::mbarrier_invalidate, "mbarrier_invalidate", "u32 ->", writes},
    {Opcode::mbarrier_arrive, "mbarrier_arrive", "u32 -> u64?", syncs},
    {Opcode::mbarrier_expect, "mbarrier_expect", "u32 u32 ->", syncs, Feature::tma},
    {Opcode::mbarrier_arrive_expect, "mbarrier_arrive_expect", "u32 u32 ->", syncs, Feature::tma},
    {Opcode::mbarrier_wait, "mbarrier_wait", "u32 u32 ->", syncs},
    {Opcode::mbarrier_wait_token, "mbarrier_wait_token", "u32 u64 ->", syncs},

    {Opcode::copy_async, "copy_async", "u32 u64 u32 ->", writes},
    {Opcode::copy_async_commit, "copy_async_commit", "->", syncs},
    {Opcode::copy_async_wait, "copy_async_wait", "->", syncs},
    {Opcode::copy_async_arrive, "copy_async_arrive", "u32 ->", syncs},

    {Opcode::bulk_load, "bulk_load", "u32 u64 u32 u32 ->", writes, Feature::tma},
    {Opcode::bulk_store, "bulk_store", "u64 u32 u32 ->", writes, Feature::tma},
    {Opcode::tma_load, "tma_load", "u32 u32 i32* u16* ->", writes, Feature::tma},
    {Opcode::tma_store, "tma_store", "u32 i32* ->", writes, Feature::tma},
    {Opcode::tma_prefetch, "tma_prefetch", "i32* ->", writes, Feature::tma},
    {Opcode::tensor_map_prefetch, "tensor_map_prefetch", "->", writes, Feature::tma},
    {Opcode::bulk_commit, "bulk_commit", "->", syncs, Feature::tma},
    {Opcode::bulk_wait, "bulk_wait", "->", syncs, Feature::tma},

    {Opcode::load_matrix, "load_matrix", "u32 -> u32 u32*", syncs},
    {Opcode::store_matrix, "store_matrix", "u32 u32 u32* ->", syncs, Feature::stmatrix},
    {Opcode::mma_sync, "mma_sync", "u32 u32 u32 u32 u32 u32 any any any any -> any any any any",
     syncs},
    {Opcode::wgmma, "wgmma", "u64 u64? bool ->", writes, Feature::wgmma},
    {Opcode::wgmma_fence, "wgmma_fence", "->", syncs, Feature::wgmma},
    {Opcode::wgmma_commit, "wgmma_commit", "->", syncs, Feature::wgmma},
    {Opcode::wgmma_wait, "wgmma_wait", "->", syncs, Feature::wgmma},

    {Opcode::set_registers, "set_registers", "->", syncs, Feature::register_budgets},
    {Opcode::dependency_wait, "dependency_wait", "->", syncs, Feature::dependent_launch},
    {Opcode::launch_dependents, "launch_dependents", "->", syncs, Feature::dependent_launch},

    {Opcode::print, "print", "_* ->", writes},
    {Opcode::assertion, "assertion", "bool ->", writes},
    {Opcode::promise, "promise", "integer ->", writes},
    {Opcode::inline_ptx, "inline_ptx", "_* -> _*", syncs},
}};

constexpr bool is_in_opcode_order() {
  for (std::size_t i = 0; i < opcodes.size(); ++i) {
    if (index(opcodes.at(i).opcode) != i) {
      return false;
    }
  }
  return true;
}
static_assert(is_in_opcode_order());

}  // namespace

const OpcodeInfo& info(Opcode opcode) {
  return opcodes.at(index(opcode));
}

}  // namespace cubist::ir
