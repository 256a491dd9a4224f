// The ways in which threads meet, and the ways in which each is weakened.
module;
#include <string_view>
#include <vector>

module concurrent;

import :author;

namespace concurrent {
namespace {

/// In place of `sync_warp`, an operation that the lanes run together but that orders no memory.
void sync_lanes(Author& a) {
  a.note("sync_warp");
  const std::string_view way =
      a.weakening({"sync_warp to shuffle", "sync_warp to shuffle", "sync_warp to ballot",
                   "sync_warp to elect", "sync_warp to mma"});
  const Value<u32> word = a.word;
  if (way == "sync_warp to shuffle") {
    a.keep(a.random.chance(50) ? shuffle_xor(word, 1) : warp_max(word));
  } else if (way == "sync_warp to ballot") {
    a.keep(ballot((word & 1U) == 0U));
  } else if (way == "sync_warp to elect") {
    a.keep(cast<u32>(elect()));
  } else if (way == "sync_warp to mma") {
    a.keep(cast<u32>(mma_sync<u8>(Line<u32, 4>{word}, Line<u32, 2>{word}, Line<i32, 4>{0})[0]));
  } else {
    a.s.sync_warp();
  }
}

void sync_threads(Author& a) {
  a.note("sync_block");
  if (a.weakens("barrier narrowed")) {
    a.s.sync_warp();
  } else {
    a.s.sync_block();
  }
}

void by_half_barriers(Author& a) {
  a.note("named barrier");
  if (a.weakens("barrier narrowed")) {
    a.s.sync_warp();
  } else {
    a.half_barriers()[a.thread / (a.group.threads / 2)].sync();
  }
}

/// Each half of the block arrives at the other's barrier, and waits at its own.
void by_crossed_barriers(Author& a) {
  a.note("named barrier arrival");
  const NamedBarriers barriers = a.s.named_barriers(2, a.group.threads);
  const Value<i32> half = a.thread / (a.group.threads / 2);
  barriers[1 - half].arrive();
  barriers[half].sync();
}

void by_cluster_barrier(Author& a) {
  a.note("cluster barrier");
  const std::string_view way =
      a.weakening({"cluster arrival relaxed", "cluster arrival relaxed", "barrier narrowed"});
  if (way == "barrier narrowed") {
    return a.s.sync_block();
  }
  const bool is_relaxed = way == "cluster arrival relaxed";
  if (is_relaxed && a.random.chance(25)) {
    a.note("fence before a relaxed cluster arrival");
    fence({.order = MemoryOrder::acq_rel, .scope = MemoryScope::cluster});
  }
  a.s.cluster_arrive(is_relaxed ? MemoryOrder::relaxed : MemoryOrder::release);
  a.s.cluster_wait();
}

void by_mbarrier(Author& a, const Trip& trip) {
  a.note("mbarrier");
  const bool by_leaders = a.random.chance(50);
  const MBarrier barrier = a.s.mbarrier("met", a.group.threads / (by_leaders ? warp_size : 1));
  if (by_leaders) {
    sync_lanes(a);
    a.s.if_(a.lane == 0, [&] { barrier.arrive(); });
  } else if (a.random.chance(40)) {
    a.note("mbarrier token");
    return barrier.arrive_and_wait();
  } else {
    barrier.arrive();
  }
  barrier.wait(cast<u32>(trip.index % 2));
}

/// Each warp arrives in every block. Trips take turns at two barriers, so that no arrival is early.
void by_peer_mbarriers(Author& a, const Trip& trip) {
  a.note("peer mbarrier");
  const MBarrier barrier = a.s.mbarriers("met", 2, a.group.size() / warp_size)[trip.index % 2];
  const std::string_view way =
      a.weakening({"peer arrival of block scope", "peer wait of block scope"});
  const auto scope_unless = [&](std::string_view narrowed) {
    return way == narrowed ? MemoryScope::block : MemoryScope::cluster;
  };
  sync_lanes(a);
  a.s.if_(a.lane < a.group.blocks,
          [&] { barrier.on_peer(a.lane).arrive(scope_unless("peer arrival of block scope")); });
  barrier.wait(cast<u32>(trip.index / 2 % 2), scope_unless("peer wait of block scope"));
}

/// One thread adds to a counter, and spins until it reaches `total`.
void count_and_spin(Author& a, const Pointer<u32>& counter, const Value<u32>& total,
                    MemoryScope scope) {
  Random& random = at_expansion(a.random);
  const bool by_fences = random.chance(50);
  const bool is_sequential = by_fences && random.chance(30);
  a.note(by_fences ? "fences round relaxed atomics" : "release and acquire");
  const bool releases = !a.weakens(by_fences ? "release fence dropped" : "release relaxed");
  const bool acquires = !a.weakens(by_fences ? "acquire fence dropped" : "acquire relaxed");
  const auto ordering = [&](bool is_ordered, MemoryOrder order) {
    const MemoryOrder strong = is_sequential ? MemoryOrder::seq_cst : order;
    return Ordering{.order = is_ordered ? strong : MemoryOrder::relaxed, .scope = scope};
  };
  if (by_fences && releases) {
    fence(ordering(true, MemoryOrder::acq_rel));
  }
  atomic_add(counter, 1U, ordering(!by_fences && releases, MemoryOrder::release));
  a.retry([&] {
    return atomic_load(counter, ordering(!by_fences && acquires, MemoryOrder::acquire)) >= total;
  });
  if (by_fences && acquires) {
    fence(ordering(true, MemoryOrder::acq_rel));
  }
}

void by_counter(Author& a, int span, const Trip& trip) {
  const int reach = span > a.group.threads ? span : a.group.threads;
  const int led = a.group.threads > 256 || a.random.chance(50) ? a.group.threads : warp_size;
  const Pointer<u32> counter = a.global(a.group.blocks) + a.member / reach;
  const MemoryScope scope = scope_for(a, reach);
  const auto gather = led == warp_size ? sync_lanes : sync_threads;
  gather(a);
  a.s.if_(a.thread % led == 0,
          [&] { count_and_spin(a, counter, cast<u32>((trip.index + 1) * (reach / led)), scope); });
  gather(a);
}

}  // namespace

MemoryScope scope_for(Author& a, int span) {
  std::vector scopes{MemoryScope::device, MemoryScope::device, MemoryScope::system};
  if (a.group.is_cluster) {
    scopes.insert(scopes.end(), 3, MemoryScope::cluster);
  }
  if (span <= a.group.threads) {
    scopes.insert(scopes.end(), 3, MemoryScope::block);
  }
  const MemoryScope scope = scopes[a.random.below(static_cast<int>(scopes.size()))];
  if (scope != MemoryScope::block && a.weakens("scope narrowed")) {
    return scope > MemoryScope::cluster && a.random.chance(40) ? MemoryScope::cluster
                                                               : MemoryScope::block;
  }
  return scope;
}

void fence_proxies(Author& a) {
  a.note("proxy fence");
  if (!a.weakens("proxy fence dropped")) {
    proxy_fence();
  }
}

void meet(Author& a, int span, const Trip& trip) {
  const Group& group = a.group;
  if (a.random.chance(15) && a.weakens("meeting dropped")) {
    return;
  }
  if (span == warp_size && a.random.chance(80)) {
    sync_lanes(a);
  } else if (span < group.threads && a.random.chance(60)) {
    by_half_barriers(a);
  } else if (span <= group.threads && a.random.chance(70)) {
    if (a.random.chance(45)) {
      by_mbarrier(a, trip);
    } else if (trip.count == 1 && group.threads > warp_size && a.random.chance(30) &&
               a.take_barrier_pair()) {
      by_crossed_barriers(a);
    } else {
      sync_threads(a);
    }
  } else if (!group.is_cluster || a.random.chance(15)) {
    by_counter(a, span, trip);
  } else if (a.random.chance(35)) {
    by_peer_mbarriers(a, trip);
  } else {
    by_cluster_barrier(a);
  }
}

void meet_after_reads(Author& a, int span, const Trip& trip) {
  a.tempted([&] { meet(a, span, trip); });
}

}  // namespace concurrent
