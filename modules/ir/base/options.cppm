// Choices that a kernel's author makes and the hardware carries out, under PTX's meanings.
export module cubist.base:options;

import :numbers;

export namespace cubist {

/// What a kernel may do to a tensor.
enum class Access : u8 { in, out, in_out };

/// `weak` is an ordinary access: one that races with any unordered write.
enum class MemoryOrder : u8 { weak, relaxed, acquire, release, acq_rel, seq_cst };

enum class MemoryScope : u8 { block, cluster, device, system };

/// How long L2 should keep the data. It never changes a result.
enum class CacheHint : u8 { normal, evict_first, evict_last };

enum class AtomicOp : u8 { add, min, max, bit_and, bit_or, bit_xor, exchange, compare_exchange };

/// The width in bytes of the rows whose 16-byte chunks TMA and wgmma permute.
enum class SwizzleWidth : u8 { none = 16, b32 = 32, b64 = 64, b128 = 128 };

/// Which axis of an MMA operand is contiguous in shared memory.
enum class Major : u8 { k, mn };

}  // namespace cubist
