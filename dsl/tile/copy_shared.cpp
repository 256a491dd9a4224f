// Blocking copies between a tensor and shared memory.
module;
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

module cubist.tile;

import :state;
import :tma_sites;
import :transfer;

namespace cubist::detail {
namespace {

void load_by_tma(const AnySharedTile& to, const Window& from) {
  const Team team = current_team();
  std::optional<CopyBarrier>& state = current_role().copy_barrier;
  if (!state) {
    state.emplace(CopyBarrier{
        .barriers = Scope::current().mbarriers("copy barrier", team.count, 1).unchecked(),
        .parity = kernel_counter("copy_parity", 0)});
  }
  const MBarrier barrier = state->barriers[team.index];
  in_leader([&] {
    barrier.arrive_and_expect(to.outer * to.inner * to.element_bytes());
    start_tma_load(to, from, barrier);
  });
  const Value<u32> parity = read(state->parity);
  barrier.wait(parity);
  state->parity.write((parity ^ 1).bundle());
}

/// Orders what the team has done to shared memory before what any of it does next, by any means.
void settle() {
  proxy_fence();
  sync_team();
}

}  // namespace

void copy_to_shared(const AnySharedTile& to, const AnyTensorTile& from) {
  const Window window{from, to.storage.column_major};
  const Path path = path_between(to, window, false);
  promise_same_in_team(from);
  remark(concat("copy from ", from.tensor.name,
                " to shared memory: ", describe_path(to, window, false)));
  settle();
  if (path == Path::tma) {
    load_by_tma(to, window);
    return;
  }
  load_by_threads(to, window, path);
  if (path == Path::vectors) {
    copy_async_commit();
    copy_async_wait();
  }
  settle();
}

void prefetch(const AnySharedTile& like, const AnyTensorTile& from) {
  const Window window{from, like.storage.column_major};
  if (path_between(like, window, false) == Path::tma) {
    in_leader([&] { start_tma_prefetch(like, window); });
  }
}

void copy_to_shared(const AnySharedTile& to, const Bundle& from) {
  sync_team();
  write_shared(to, from);
  settle();
}

void copy_to_tensor(const AnyTensorTile& to, const AnySharedTile& from,
                    std::optional<AtomicOp> reduce) {
  if (!to.tensor.writable) {
    refuse(to.tensor.name, " is read-only; declare it Out or InOut");
  }
  const Window window{to, from.storage.column_major};
  window.check_does_not_round();
  promise_same_in_team(to);
  const std::string title = concat("copy from shared memory to ", to.tensor.name, ": ");
  settle();
  if (path_between(from, window, true, reduce) == Path::tma) {
    const auto by_tma = [&] {
      in_leader([&] {
        start_tma_store(window, from, reduce);
        bulk_commit();
        bulk_wait_for_reads();
      });
      remark(title + describe_path(from, window, true, reduce));
    };
    record_store({.reduces = reduce.has_value()}, to, from.rows(), from.columns(), by_tma,
                 [&] { remark(title + store_by_threads(window, from, reduce)); });
  } else {
    store_by_threads(window, from, reduce);
    remark(title + describe_path(from, window, true, reduce));
  }
  sync_team();
}

}  // namespace cubist::detail
