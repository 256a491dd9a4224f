// Asynchronous copies into and out of shared memory.
module;
#include <iterator>
#include <optional>
#include <vector>

module concurrent;

import :author;

namespace concurrent {
namespace {

enum class Engine : u8 { groups, counted, bulk, tma, multicast };

void fence_global_proxies(Author& a) {
  a.note("global proxy fence");
  if (!a.weakens("global proxy fence dropped")) {
    global_proxy_fence();
  }
}

/// Brings rows of global memory, a word for each thread of a block, into two stages.
class Loader {
 public:
  Loader(Author& a, Engine engine)
      : a_(a),
        engine_(engine),
        width_(a.group.threads),
        rows_(a.global_rows(2 * a.group.size())),
        stages_(a.shared(2 * width_)) {
    if (engine != Engine::groups) {
      landed_.emplace(a.s.mbarriers("landed", 3, engine == Engine::counted ? width_ : 1));
    }
    if (engine >= Engine::tma) {
      map_.emplace(rows_, std::vector{1, width_});
    }
  }

  [[nodiscard]] Pointer<u32> row(int number) const {
    return rows_.pointer(a_.group_index, start_of(number));
  }
  [[nodiscard]] Pointer<u32> stage(int number) const { return stages_ + number * width_; }

  /// Copy number `copy` takes row `from` to stage `to`.
  void start(int copy, int to, int from) const {
    if (engine_ <= Engine::counted) {
      copy_async(stage(to) + a_.thread, row(from) + a_.thread, 4);
      return engine_ == Engine::groups ? copy_async_commit()
                                       : (*landed_)[copy].arrive_after_copies();
    }
    a_.s.if_(a_.thread == 0, [&] {
      const MBarrier landed = (*landed_)[copy];
      const auto bytes = static_cast<u32>(4 * width_);
      landed.arrive_and_expect(bytes);
      if (engine_ == Engine::bulk) {
        bulk_load(stage(to), row(from), bytes, landed);
      } else if (engine_ == Engine::tma) {
        map_->load(stage(to), {a_.group_index, start_of(from)}, landed);
      } else {
        const auto everyone = static_cast<u16>((1 << a_.group.blocks) - 1);
        a_.s.if_(a_.block == 0, [&] {
          map_->multicast(stage(to), {a_.group_index, start_of(from)}, landed, everyone);
        });
      }
    });
  }

  /// Makes the copy visible to each span. `later` copies have started since.
  void await(int copy, int later, int span) const {
    if (engine_ == Engine::groups) {
      copy_async_wait(later + (a_.weakens("cp.async wait count raised") ? 1 : 0));
      meet(a_, span);
    } else if (!a_.random.chance(30) || !a_.weakens("wait for a copy dropped")) {
      (*landed_)[copy].wait(0);
    }
  }

 private:
  [[nodiscard]] Value<i32> start_of(int row) const { return (2 * a_.block + row) * width_; }

  Author& a_;
  Engine engine_;
  int width_;
  InOut<u32, 2> rows_;
  Pointer<u32> stages_;
  std::optional<MBarriers> landed_;
  std::optional<TensorMap> map_;
};

Engine draw_engine(Author& a) {
  if (a.group.is_cluster && a.random.chance(30)) {
    a.note("TMA multicast");
    return Engine::multicast;
  }
  const Engine engine =
      a.random.among({Engine::groups, Engine::counted, Engine::bulk, Engine::tma});
  a.note(engine == Engine::groups    ? "cp.async groups"
         : engine == Engine::counted ? "cp.async on an mbarrier"
         : engine == Engine::bulk    ? "bulk load"
                                     : "TMA load");
  return engine;
}

enum class Store : u8 { bulk, tma, integer_sum, subnormal_sum };

/// Returns the group's row of the destination, whose type says how a reduction adds.
template <class T>
Pointer<u32> start_store(Author& a, Store store, const Pointer<u32>& stage) {
  const int width = a.group.threads;
  const InOut<T, 2> rows = a.global_rows<T>(a.group.size());
  const Value<i32> start = a.block * width;
  a.s.if_(a.thread == 0, [&] {
    if (store == Store::bulk) {
      a.note("bulk store");
      bulk_store(rows.pointer(a.group_index, start), stage, static_cast<u32>(4 * width));
    } else if (store == Store::tma) {
      a.note("TMA store");
      TensorMap{rows, {1, width}}.store({a.group_index, start}, stage);
    } else {
      a.note(store == Store::integer_sum ? "TMA reduction" : "TMA reduction of subnormals");
      TensorMap{rows, {1, width}}.reduce(AtomicOp::add, {a.group_index, start}, stage);
    }
    bulk_commit();
    bulk_wait_for_reads(a.weakens("bulk wait count raised") ? 1 : 0);
  });
  return Pointer<u32>{rows.pointer(a.group_index, 0)};
}

}  // namespace

/// Two copies are in flight at once, and a third refills the first one's stage.
void load_asynchronously(Author& a) {
  const Engine engine = draw_engine(a);
  const bool is_bulk = engine >= Engine::bulk;
  const int width = a.group.threads;
  const int near = a.random.among({warp_size, width});
  const int flip = a.random.below(a.random.among({near, near, 1}));
  const int span = engine == Engine::multicast ? a.group.size() : is_bulk ? width : near;
  const int uses = a.random.among({1, 2});
  const Loader loader{a, engine};
  const auto read = [&](int stage) { return (loader.stage(stage) + (a.thread ^ flip)).load(); };

  for (int i = 0; i < 2; ++i) {
    (loader.row(i) + a.thread).store(a.word + static_cast<u32>(i));
    (loader.stage(i) + a.thread).store(rubbish);
  }
  if (is_bulk) {
    fence_global_proxies(a);
    fence_proxies(a);
    meet(a, span);
  }
  loader.start(0, 0, 0);
  loader.start(1, 1, 1);
  loader.await(0, 1, near);
  a.dawdle();
  const Value<u32> first = read(0);
  if (is_bulk) {
    fence_proxies(a);
  }
  meet_after_reads(a, span);
  loader.start(2, 0, 1);
  loader.await(1, 1, near);
  const Value<u32> second = read(1);
  loader.await(2, 0, near);
  a.consume({first, second, read(0)}, uses);

  a.on_host([=](Words& words) {
    const Words before = words;
    for (int member = 0; member < std::ssize(words); ++member) {
      const u32 source = before[(engine == Engine::multicast ? member % width : member) ^ flip];
      for (int i = 0; i < 3 * uses; ++i) {
        words[member] = mix(words[member], source + (i % 3 == 0 ? 0 : 1));
      }
    }
  });
}

/// A stage goes to global memory, is overwritten once it has been read, and is read back.
void store_asynchronously(Author& a) {
  const Store store =
      a.random.among({Store::bulk, Store::tma, Store::integer_sum, Store::subnormal_sum});
  const int width = a.group.threads;
  const int span = a.random.among({width, a.group.size()});
  const int flip = a.random.below(span);
  const bool is_subnormal = store == Store::subnormal_sum;
  const u32 kept_bits = is_subnormal ? 0xFFFFU : ~0U;
  const Pointer<u32> stage = a.shared(width);

  a.dawdle();
  const Value<u32> value = a.word & kept_bits;
  a.diverge([&] { (stage + a.thread).store(value); });
  fence_proxies(a);
  meet(a, width);
  const Pointer<u32> row = (is_subnormal ? start_store<f32> : start_store<u32>)(a, store, stage);
  meet(a, width);
  (stage + a.thread).store(rubbish);
  a.s.if_(a.thread == 0, [&] {
    if (!a.weakens("bulk wait for reads only")) {
      bulk_wait();
    }
    fence_global_proxies(a);
  });
  meet(a, span);
  a.absorb((row + (a.member ^ flip)).load());

  a.on_host([=](Words& words) {
    const Words before = words;
    for (int member = 0; member < std::ssize(words); ++member) {
      words[member] = mix(words[member], before[member ^ flip] & kept_bits);
    }
  });
}

}  // namespace concurrent
