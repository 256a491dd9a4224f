// The helpers of a kernel with time-outs.
//
// A thread that blocks in hardware cannot look at a clock. So named barriers, the cluster barrier
// and the pool of registers are kept as counters in extra shared memory, which threads poll.
module;
#include <string>
#include <string_view>

module cubist.cuda:timeouts;

import cubist.ir;
import :code;
import :prelude;
import :text;
import :threads;

namespace cubist::cuda {

/// The bytes of shared memory that `Counters` takes.
constexpr int counter_bytes = 96;

constexpr std::string_view deadlines = R"(
HELPER u64 nanoseconds() {
  u64 now;
  PER_THREAD asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Tells the host which thread failed here.
HELPER void mark_site(u64* site) {
  const u64 who = u64(block_index()) << 32 | (thread_index() + 1);
  PER_THREAD asm volatile("st.relaxed.sys.u64 [%0], %1; fence.sc.sys;"
      : : "l"(site), "l"(who) : "memory");
}

HELPER void check(bool condition, u64* site) {
  if (condition) return;
  mark_site(site);
  PER_THREAD asm volatile("trap;");
}

// Traps only after a second time-out, by when all that were waiting have marked their sites.
HELPER void check_deadline(u64 start, u64* site) {
  const u64 timeout = $milliseconds * 1000000ull;
  if (nanoseconds() - start < timeout) return;
  mark_site(site);
  while (nanoseconds() - start < 2 * timeout) {}
  PER_THREAD asm volatile("trap;");
})";

constexpr std::string_view counters = R"(
// A barrier's counter holds its phase in the high half, and its arrivals in the low one.
struct Counters {
  // Byte offsets. The 16 named barriers come first, and each scheduler has its own pool.
  static constexpr u32 cluster_barrier = 64, exited = 68, register_pools = 72, bytes = $bytes;

  u32 address;
  u32 threads;    // of the block, in whole warps
  u32 weight;     // how many of them this thread stands for
  u32 registers;  // that this thread has now
  u32 cluster_phase;
  bool owes_cluster_wait;
};

HELPER u32 counter_read(u32 address) {
  u32 value;
  PER_THREAD asm volatile("ld.acquire.$where.u32 %0, [%1];"
      : "=r"(value) : "r"(address) : "memory");
  return value;
}

HELPER u32 counter_add(u32 address, u32 amount) {
  u32 old;
  PER_THREAD asm volatile("atom.acq_rel.$where.add.u32 %0, [%1], %2;"
      : "=r"(old) : "r"(address), "r"(amount) : "memory");
  return old;
}

HELPER bool counter_replace(u32 address, u32 expected, u32 value) {
  u32 old;
  PER_THREAD asm volatile("atom.acq_rel.$where.cas.b32 %0, [%1], %2, %3;"
      : "=r"(old) : "r"(address), "r"(expected), "r"(value) : "memory");
  return old == expected;
}

HELPER Counters start_counters(u32 address, u32 block_size, u32 registers) {
  if (thread_index() == 0) {
    for (u32 offset = 0; offset < Counters::bytes; offset += 4) {
      PER_THREAD asm volatile("st.shared.u32 [%0], 0;" : : "r"(address + offset) : "memory");
    }
  }
  asm volatile("$meet" : : : "memory");
  const u32 threads = (block_size + 31) / 32 * 32;
  const u32 weight = thread_index() + 1 == block_size ? threads - thread_index() : 1;
  return {address, threads, weight, registers, 0, false};
}

// Returns the phase that the arrival belongs to.
HELPER u32 count_arrival(const Counters& counters, u32 offset, u32 threads) {
  const u32 old = counter_add(counters.address + offset, counters.weight);
  const u32 arrived = old & 0xffff;
  if ((arrived + counters.weight) % threads == 0) {
    counter_add(counters.address + offset, 0x10000 - threads);
  }
  return ((old >> 16) + arrived / threads) & 0xffff;
}

// A barrier of the whole block does not wait for threads that have exited.
HELPER void await_phase(u32 block, u32 offset, u32 phase, u32 whole_block, u64* site) {
  for (const u64 start = nanoseconds();; check_deadline(start, site)) {
    const u32 seen = counter_read(block + offset);
    if (i16((seen >> 16) - phase) > 0) return;
    const u32 exited = whole_block == 0 ? 0 : counter_read(block + Counters::exited);
    if (exited != 0 && (seen & 0xffff) + exited >= whole_block) {
      counter_replace(block + offset, seen, (seen | 0xffff) + 1);
    }
  }
}

HELPER void barrier_arrive(const Counters& counters, u32 id, u32 threads) {
  count_arrival(counters, 4 * id, threads);
}

HELPER void barrier_sync(const Counters& counters, u32 id, u32 threads, u64* site) {
  await_phase(counters.address, 4 * id, count_arrival(counters, 4 * id, threads), 0, site);
}

HELPER void block_sync(const Counters& counters, u32 id, u64* site) {
  const u32 phase = count_arrival(counters, 4 * id, counters.threads);
  await_phase(counters.address, 4 * id, phase, counters.threads, site);
}

HELPER void count_exit(const Counters& counters) {
  counter_add(counters.address + Counters::exited, counters.weight);
})";

constexpr std::string_view cluster_counters = R"(
// Each block counts its own arrivals, and a thread that waits looks at every block's.
HELPER void cluster_arrive(Counters& counters) {
  count_arrival(counters, Counters::cluster_barrier, counters.threads);
  counters.owes_cluster_wait = true;
}

HELPER void cluster_wait(Counters& counters, u32 blocks, u64* site) {
  for (u32 rank = 0; rank < blocks; ++rank) {
    await_phase(peer_address(counters.address, rank), Counters::cluster_barrier,
                counters.cluster_phase, counters.threads, site);
  }
  ++counters.cluster_phase;
  counters.owes_cluster_wait = false;
}

// A block stays until its peers have no more need of its counters.
HELPER void leave_cluster(Counters& counters, u32 blocks, u64* site) {
  if (counters.owes_cluster_wait) cluster_wait(counters, blocks, site);
  count_exit(counters);
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" : : : "memory");
})";

constexpr std::string_view register_counters = R"(
HELPER u32 register_pool(const Counters& counters) {
  return counters.address + Counters::register_pools + thread_index() / 32 % 4 * 4;
}

HELPER void return_registers(Counters& counters, u32 count) {
  if (thread_index() % 32 == 0) counter_add(register_pool(counters), counters.registers - count);
  counters.registers = count;
}

// Once this returns, setmaxnreg.inc will find what it asks for.
HELPER void reserve_registers(Counters& counters, u32 count, u64* site) {
  const u32 pool = register_pool(counters), needed = count - counters.registers;
  for (const u64 start = nanoseconds(); thread_index() % 32 == 0; check_deadline(start, site)) {
    const u32 spare = counter_read(pool);
    if (spare >= needed && counter_replace(pool, spare, spare - needed)) break;
  }
  counters.registers = count;
  warp_sync();
})";

/// Defines several functions at once, and keeps locals from taking their names.
void define_group(Prelude& prelude, const std::string& text) {
  prelude.define(text, text);
  for (const std::string_view line : split(text, "\nHELPER ")) {
    prelude.reserve(std::string(split(split(line, "(").front(), " ").back()));
  }
}

void define_deadlines(Prelude& prelude, int milliseconds) {
  thread_index(prelude);
  block_index(prelude);
  define_group(prelude, substitute(deadlines, {{"milliseconds", concat(milliseconds)}}));
}

void define_counters(Prelude& prelude) {
  const bool has_clusters = prelude.target().has(Feature::clusters);
  define_group(
      prelude,
      substitute(counters, {{"bytes", concat(counter_bytes)},
                            {"where", has_clusters ? "cluster.shared::cluster" : "cta.shared"},
                            {"meet", has_clusters ? "barrier.cluster.arrive; barrier.cluster.wait;"
                                                  : "bar.sync 0;"}}));
}

void define_cluster_counters(Prelude& prelude) {
  peer_address(prelude, {}, {});
  define_group(prelude, std::string(cluster_counters));
}

void define_register_counters(Prelude& prelude) {
  warp_sync(prelude);
  define_group(prelude, std::string(register_counters));
}

}  // namespace cubist::cuda
