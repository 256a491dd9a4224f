// Asynchronous copies of flat ranges, one instruction each.
module;
#include <vector>

export module cubist.thread:copies;

import cubist.base;
import :barriers;
import :call_site;
import :pointer;
import :value;

export namespace cubist {

/// cp.async: starts copying 4, 8 or 16 aligned bytes from global to shared memory.
void copy_async(const Address& to, const Address& from, int bytes, Here here = {});

/// Reads only the first `valid_bytes`, and fills the rest with zeros.
void copy_async(const Address& to, const Address& from, int bytes, const Value<u32>& valid_bytes,
                Here here = {});

/// Closes a group of this thread's `copy_async`s.
void copy_async_commit(Here here = {});

/// Waits until at most the `pending` newest groups are in flight.
void copy_async_wait(int pending = 0, Here here = {});

/// Starts a copy from global to shared memory, whose bytes `barrier` counts. Both addresses and the
/// size are multiples of 16 bytes.
void bulk_load(const Address& to, const Address& from, const Value<u32>& bytes,
               const MBarrier& barrier, Here here = {});

/// Starts a copy from shared to global memory, in this thread's open group.
void bulk_store(const Address& to, const Address& from, const Value<u32>& bytes, Here here = {});

/// Closes a group of this thread's bulk and tensor stores.
void bulk_commit(Here here = {});

/// Waits until all but the `pending` newest groups have written their destinations.
void bulk_wait(int pending = 0, Here here = {});

/// Waits only until they have read their sources, which can then be reused.
void bulk_wait_for_reads(int pending = 0, Here here = {});

}  // namespace cubist
