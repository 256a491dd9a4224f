// Describes a race between two accesses, with the remedy that fits where the two threads are.
module;
#include <array>
#include <string>

module cubist.sim;

import cubist.ir;
import :reports;

namespace cubist::sim {
namespace {

/// The narrowest group of threads that holds both.
enum class Span : u8 { warp, block, cluster, device };

Span span_of(const Scopes& scopes, const OpEvent& a, const OpEvent& b) {
  const auto share = [&](MemoryScope scope) {
    return scopes.domain(a.warp, scope) == scopes.domain(b.warp, scope);
  };
  if (share(MemoryScope::block)) {
    return a.warp == b.warp ? Span::warp : Span::block;
  }
  return share(MemoryScope::cluster) ? Span::cluster : Span::device;
}

const char* scope_for(Span span) {
  if (span <= Span::block) {
    return "MemoryScope::block";
  }
  return span == Span::cluster ? "MemoryScope::cluster" : "MemoryScope::device";
}

std::string remedy_for_order(Span span) {
  switch (span) {
    case Span::warp:
      return "call s.sync_warp() between the two, or between tile operations sync_team(); "
             "shuffles, votes and MMAs order no memory";
    case Span::block:
      return "call s.sync_block() between the two, or within a role sync_team(); or have the first "
             "thread arrive() on an mbarrier for which the second waits, after s.sync_warp() if "
             "one "
             "lane arrives for its warp";
    case Span::cluster:
      return "call s.sync_cluster() between the two, or arrive() and wait() on an mbarrier with "
             "MemoryScope::cluster on both sides; a relaxed or block-scope arrival is not enough";
    case Span::device:
      break;
  }
  return "after the first, write a flag with MemoryOrder::release, and before the second, wait for "
         "it with MemoryOrder::acquire, both of MemoryScope::device; a fence() counts only in the "
         "thread that accesses the flag. If one thread of a block does that for the others, call "
         "s.sync_block() between it and their accesses. Or put the two in different s.kernel()s";
}

std::string remedy_for_atomics(const AccessRecord& earlier, const AccessRecord& later, Span span) {
  if (earlier.kind.strong != later.kind.strong) {
    return concat(
        "if the two may run at once, make both atomic, with atomic_load() or "
        "atomic_store(); otherwise ",
        remedy_for_order(span));
  }
  if (earlier.kind.size != later.kind.size) {
    return concat("give both atomics the same size; or ", remedy_for_order(span));
  }
  return concat("give both atomics ", scope_for(span), ", so that their scope holds both threads");
}

Finding describe_missing_proxy_fence(const AccessRecord& earlier, const std::string& start,
                                     bool is_global) {
  const char* const access = earlier.kind.writes ? "write" : "read";
  std::string remedy = concat("call ", is_global ? "global_proxy_fence()" : "proxy_fence()",
                              " after the ", access, ", before the barrier that follows it");
  if (earlier.kind.remote) {
    remedy = concat(
        "call proxy_fence() in the block that owns the memory, after the barrier that "
        "follows the peer's ",
        access);
  }
  return {Hazard::missing_proxy_fence,
          concat(start, "through the async proxy, with no proxy fence since an ordinary ", access),
          remedy};
}

}  // namespace

std::string remedy_for_unfinished(Agent agent) {
  constexpr const char* in_the_issuer =
      " in the thread that issued it, or after a tile's copy() in all of the team; other threads "
      "then need a barrier, or a release and an acquire";
  switch (kind_of(agent)) {
    case AgentKind::async_copies:
      return concat("call copy_async_commit() and copy_async_wait()", in_the_issuer);
    case AgentKind::bulk_reads:
      return concat("call bulk_commit() and bulk_wait_for_reads()", in_the_issuer);
    case AgentKind::bulk_writes:
      return concat("call bulk_commit() and bulk_wait()", in_the_issuer,
                    "; bulk_wait_for_reads() does not wait for the writes");
    case AgentKind::products:
      return "call mma_wait(), or after wgmma(), wgmma_commit() and wgmma_wait(), before the "
             "barrier that frees the buffer";
    case AgentKind::barrier:
    case AgentKind::warp:
    case AgentKind::earlier_kernels:
      break;
  }
  return "wait() for the phase of the mbarrier on which the copy completes";
}

Finding describe_conflict(const Machine& machine, const Conflict& conflict,
                          const AccessRecord& later, const std::string& element, bool is_global) {
  const AccessRecord& earlier = conflict.earlier;
  const Agent agent = earlier.event.epoch.agent;
  const Span span = span_of(machine.scopes, earlier.event, later.event);
  const std::string start = concat(element, later.kind.writes ? " is written " : " is read ");
  const char* const access = earlier.kind.writes ? "write" : "read";
  if (conflict.missing == Conflict::Missing::exclusiveness) {
    return {Hazard::data_race, concat(element, " is loaded as read-only, but the kernel writes it"),
            "declare the tensor InOut, or its output in_place_with() it"};
  }
  if (conflict.missing == Conflict::Missing::proxy_fence) {
    return describe_missing_proxy_fence(earlier, start, is_global);
  }
  if (conflict.missing == Conflict::Missing::release && kind_of(agent) != AgentKind::warp) {
    return {
        Hazard::data_race,
        concat(start, "after an asynchronous ", access, " that only another thread has waited for"),
        remedy_for_order(span)};
  }
  if (kind_of(agent) == AgentKind::warp) {
    const bool has_atomic = (earlier.kind.strong || later.kind.strong) && !later.kind.async;
    const char* const for_writers = span <= Span::block
                                        ? "give each element one writer, as in_leader() does, or "
                                          "combine them with an AtomicOp; or "
                                        : "give each block its own elements, by s.block_index(), "
                                          "or combine them with an AtomicOp; or ";
    return {Hazard::data_race, concat(start, "with nothing to order it after a ", access),
            has_atomic ? remedy_for_atomics(earlier, later, span)
                       : concat(earlier.kind.writes && later.kind.writes ? for_writers : "",
                                remedy_for_order(span))};
  }
  // Two warps that write one element of a tensor rarely mean to communicate through it.
  if (is_global && earlier.kind.writes && later.kind.writes && span != Span::warp) {
    return {Hazard::data_race, concat(start, "with nothing to order it after another warp's store"),
            concat("give each element one writer; or, to hand it over, ",
                   remedy_for_unfinished(agent))};
  }
  return {earlier.kind.writes ? Hazard::unfinished_copy : Hazard::source_in_use,
          concat(start, "while an asynchronous ", access, " of it may be in flight"),
          remedy_for_unfinished(agent)};
}

}  // namespace cubist::sim
