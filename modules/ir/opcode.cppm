module;
#include <string_view>

export module cubist.ir:opcode;

import cubist.base;

export namespace cubist::ir {

/// Every operation. A comment gives `(operands) -> results [attributes]`; opcode.cpp holds the
/// table that the passes read. Global addresses are u64 and shared ones u32. A shared address is
/// also a valid cluster address of the block's own memory.
enum class Opcode : u8 {
  // Arithmetic, as `evaluate` defines it. Operands share a type unless stated.
  add,
  subtract,
  multiply,
  divide,
  remainder,
  min,
  max,
  negate,
  abs,
  fma,
  multiply_high,
  add_saturate,
  subtract_saturate,
  bit_and,  ///< the four bit operations take booleans too
  bit_or,
  bit_xor,
  bit_not,
  shift_left,
  shift_right,
  popcount,
  leading_zeros,
  bit_reverse,
  byte_permute,  ///< (u32 low, u32 high, u32 selector) -> u32, as prmt.b32
  equal,         ///< comparisons give a boolean
  not_equal,
  less,
  less_equal,
  select,    ///< (boolean, if true, if false)
  convert,   ///< to the result's type; neither type is a pair
  bit_cast,  ///< to a type of the same size; neither is boolean
  pack,      ///< (low, high) -> pair. Operands are its half type, or f32 to be converted
  low_half,  ///< (pair) -> its half type
  high_half,
  math,  ///< (x) or (x, y), in f32 or f64; the fast functions in f32 only [MathFunction]

  // Position. Blocks, clusters and grids have one axis; all give i32.
  thread_index,
  block_index,
  block_size,
  block_count,
  cluster_rank,

  /// (index, extent) -> index, of one integer type; traps unless 0 <= index < extent.
  /// [Text: what is indexed, such as "axis 1 of x"]
  checked_index,

  // Variables: per-thread arrays. Indices are i32.
  declare,         ///< starts a lifetime that ends with the region, contents unwritten [VariableId]
  read_variable,   ///< (index) -> element [VariableId]
  write_variable,  ///< (index, element) [VariableId]
  read_table,      ///< (index) -> element [TableId]

  // Control flow.
  branch,    ///< (boolean), with regions `then` and `else`
  for_loop,  ///< (start, stop, step > 0) -> counter, one region. The counter never wraps [Unroll]
  loop,      ///< repeats its region until a break
  break_loop,
  continue_loop,
  exit,  ///< ends the thread

  // Memory.
  shared_address,  ///< -> u32 [SharedBufferId]
  peer_address,    ///< (shared address, i32 rank) -> cluster address, as mapa
  load,            ///< (address) -> 1, 2 or 4 elements, at most 16 bytes, aligned [MemoryAccess]
  store,           ///< (address, 1, 2 or 4 elements) [MemoryAccess]
  /// (address, value) or (address, expected, desired) -> old value; or, with no result, (address,
  /// 1, 2 or 4 values) for as many elements, aligned, each atomic by itself [Atomic]
  atomic,
  fence,        ///< [MemoryAccess: order and scope]
  proxy_fence,  ///< fence.proxy.async [MemoryAccess: space]

  // Warps. Every lane of the warp that exists must take part.
  shuffle,  ///< (32-bit value, i32 lane or distance) -> value [ShuffleMode]
  ballot,   ///< (boolean) -> u32
  elect,    ///< -> boolean, true in one lane, always the same one
  warp_sync,

  // Block and cluster barriers. Whole warps take part.
  barrier_sync,    ///< (i32 id) for the whole block, or (i32 id, i32 threads)
  barrier_arrive,  ///< (i32 id, i32 threads)
  cluster_arrive,  ///< [MemoryAccess: order is release or relaxed]
  cluster_wait,    ///< acquires

  // mbarriers. Counts, bytes and parities are u32. [MemoryAccess] gives the space (shared, or
  // cluster for a peer's barrier) and the scope of an arrival's release or a wait's acquire.
  mbarrier_init,           ///< (barrier, arrivals)
  mbarrier_init_fence,     ///< fence.mbarrier_init.release.cluster
  mbarrier_invalidate,     ///< (barrier)
  mbarrier_arrive,         ///< (barrier) -> nothing, or a u64 token if local [MemoryAccess]
  mbarrier_expect,         ///< (barrier, bytes), without arriving [MemoryAccess]
  mbarrier_arrive_expect,  ///< (barrier, bytes) [MemoryAccess]
  mbarrier_wait,           ///< (barrier, parity) [MemoryAccess]
  mbarrier_wait_token,     ///< (barrier, token) [MemoryAccess]

  // cp.async.
  copy_async,  ///< (shared, global, u32 bytes to read); the rest is zeroed [AsyncCopy]
  copy_async_commit,
  copy_async_wait,    ///< [GroupWait]
  copy_async_arrive,  ///< (barrier): one counted arrival once this thread's earlier copies land

  // Bulk and tensor copies. Coordinates are i32, innermost first.
  bulk_load,   ///< (shared, global, u32 bytes, barrier)
  bulk_store,  ///< (global, shared, u32 bytes)
  /// (shared, barrier, coordinates..., u16 im2col offsets..., u16 mask if multicast) [TensorCopy]
  tma_load,
  tma_store,            ///< (shared, coordinates...) [TensorCopy]
  tma_prefetch,         ///< (coordinates...): brings a box into L2 [TensorCopy]
  tensor_map_prefetch,  ///< [TensorCopy]
  bulk_commit,
  bulk_wait,  ///< [GroupWait]

  // Tensor cores.
  load_matrix,   ///< (shared) -> 1, 2 or 4 u32 [MatrixMove]
  store_matrix,  ///< (shared, 1, 2 or 4 u32) [MatrixMove]
  mma_sync,      ///< m16n8, K of 32 bytes: (4 u32 of A, 2 u32 of B, 4 of C) -> 4 of D [MmaTypes]
  /// (u64 descriptor of A unless in registers, u64 descriptor of B, boolean accumulate) [Wgmma]
  wgmma,
  wgmma_fence,
  wgmma_commit,
  wgmma_wait,  ///< [GroupWait]

  set_registers,      ///< setmaxnreg [RegisterBudget]
  dependency_wait,    ///< griddepcontrol.wait
  launch_dependents,  ///< griddepcontrol.launch_dependents

  print,       ///< (values...) and a newline [Text: "{}" stands for each value]
  assertion,   ///< (boolean): traps if false [Text]
  promise,     ///< (integer): the simulator checks it, and a GPU does nothing [Promise]
  inline_ptx,  ///< (inputs...) -> outputs... [InlinePtx]
};

/// What the passes may do with an operation.
enum class Effect : u8 {
  pure,     ///< fold, merge, move or drop it
  reads,    ///< drop it, or reorder it among its pure and reading neighbours
  writes,   ///< leave it where it is
  syncs,    ///< as `writes`, and it orders other operations
  control,  ///< as `writes`, and it holds or leaves a region
};

struct OpcodeInfo {
  Opcode opcode;
  std::string_view name;
  /// Operand types, "->", then result types. opcode.cpp explains the notation.
  std::string_view signature;
  Effect effect;
  Feature feature = Feature::baseline;
};

const OpcodeInfo& info(Opcode opcode);

constexpr bool is_arithmetic(Opcode opcode) {
  return opcode <= Opcode::math;
}

}  // namespace cubist::ir
