// Each thread writes cells, reads a partner's, and overwrites its own.
module;
#include <deque>
#include <vector>

module concurrent;

import :author;

namespace concurrent {
namespace {

enum class Home : u8 { shared, cluster, global };
enum class Readers : u8 { all, odd_blocks, odd_words };
enum class Atomically : u8 { never, stores, exchanges, loads };

struct Exchange {
  Group group;
  int span = 0;
  int flip = 0;   ///< the partner's place differs in these bits, or else
  int shift = 0;  ///< lies this far on, round the span
  int cells = 1;  ///< of each thread
  int trips = 1;
  int uses = 1;
  Readers readers = Readers::all;

  // The result does not depend on the rest.
  Home home = Home::shared;
  bool is_spread = false;  ///< a warp's cells lie in one bank, or in 32 cache lines
  bool pushes = false;     ///< the cells lie with their reader
  bool uses_late = false;  ///< after the overwriting
  Atomically atomically = Atomically::never;

  [[nodiscard]] int partner_of(int member) const {
    return member / span * span + ((member % span ^ flip) + shift) % span;
  }

  /// A span's first cells are repeated after its last, so a shift is a constant offset.
  [[nodiscard]] int slots() const { return group.threads + group.threads / span * shift; }
  [[nodiscard]] int slot_stride() const { return is_spread ? 32 : 1; }
  [[nodiscard]] int cell_stride() const {
    return is_spread && home != Home::global ? 1 : slots() * slot_stride();
  }
  [[nodiscard]] int words() const {
    return is_spread && home != Home::global ? slots() * 32 : cells * cell_stride();
  }

  void operator()(Words& words) const {
    for (int trip = 0; trip < trips; ++trip) {
      const Words before = words;
      for (int member = 0; member < group.size(); ++member) {
        const bool reads = readers == Readers::odd_blocks  ? member / group.threads % 2 == 1
                           : readers == Readers::odd_words ? before[member] % 2 == 1
                                                           : true;
        for (int i = 0; i < uses * cells; ++i) {
          words[member] = mix(words[member], reads ? before[partner_of(member)] + i % cells : 0);
        }
      }
    }
  }
};

Exchange draw(Author& a) {
  Random& random = a.random;
  Exchange e{.group = a.group, .span = a.any_span()};
  const bool crosses_blocks = e.span > a.group.threads;
  if (!crosses_blocks && random.chance(60)) {
    e.shift = random.among({1, 1, 2});
  } else {
    // A partner that is nearer than the span makes some weakenings harmless.
    e.flip = random.chance(50) ? e.span - 1 : random.below(random.among({e.span, e.span, 32, 1}));
    e.pushes = random.chance(20);
  }
  const bool is_heavy = random.chance(a.group.threads > 256 ? 85 : 20);
  e.cells = is_heavy ? random.among({8, 16}) : random.among({1, 1, 2, 3});
  e.is_spread = is_heavy || random.chance(15);
  e.trips = is_heavy ? 1 : random.among({1, 1, 1, 2, 3});
  e.uses = random.among({1, 2, 2});
  e.uses_late = random.chance(70);
  if (crosses_blocks && random.chance(50)) {
    e.readers = Readers::odd_blocks;
  } else if (random.chance(15)) {
    e.readers = Readers::odd_words;
  }
  if (!is_heavy && random.chance(20)) {
    e.atomically = random.among({Atomically::stores, Atomically::exchanges, Atomically::loads});
  }
  e.home = crosses_blocks ? Home::cluster : Home::shared;
  if ((crosses_blocks && !a.group.is_cluster) || !a.has_shared(e.words()) || random.chance(40)) {
    e.home = Home::global;
  }
  return e;
}

class Cells {
 public:
  Cells(Author& a, const Exchange& e)
      : a_(a),
        e_(e),
        first_(e.home == Home::global ? a.global(a.group.blocks * e.words())
                                      : a.shared(e.words())) {}

  void write(FunctionRef<Value<u32>(int)> value_of, bool backwards) const {
    const Pointer<u32> cells = e_.pushes ? of_partner() : own();
    for (int i = 0; i < e_.cells; ++i) {
      const int cell = backwards ? e_.cells - 1 - i : i;
      store(cells + cell * e_.cell_stride(), value_of(cell));
    }
  }

  void repeat_after_span(FunctionRef<Value<u32>(int)> value_of) const {
    a_.s.if_(a_.thread % e_.span < e_.shift, [&] {
      for (int cell = 0; cell < e_.cells; ++cell) {
        store(own() + (e_.span * e_.slot_stride() + cell * e_.cell_stride()), value_of(cell));
      }
    });
  }

  [[nodiscard]] Value<u32> read(int cell) const {
    const Pointer<u32> source = (e_.pushes ? own() : of_partner()) + cell * e_.cell_stride();
    return e_.atomically == Atomically::loads ? atomic_load(source) : source.load();
  }

 private:
  void store(const Pointer<u32>& target, const Value<u32>& value) const {
    if (e_.atomically == Atomically::stores) {
      atomic_store(target, value);
    } else if (e_.atomically == Atomically::exchanges) {
      atomic(AtomicOp::exchange, target, value);
    } else {
      target.store(value);
    }
  }

  [[nodiscard]] Pointer<u32> of(const Value<i32>& block, const Value<i32>& thread) const {
    const Value<i32> offset = (thread + thread / e_.span * e_.shift) * e_.slot_stride();
    return first_ + (e_.home == Home::global ? block * e_.words() + offset : offset);
  }

  [[nodiscard]] Pointer<u32> own() const { return of(a_.block, a_.thread); }

  [[nodiscard]] Pointer<u32> of_partner() const {
    if (e_.shift != 0) {
      return own() + e_.shift * e_.slot_stride();
    }
    const Value<i32> block = a_.block ^ (e_.flip / a_.group.threads);
    const Pointer<u32> cells = of(block, a_.thread ^ (e_.flip % a_.group.threads));
    return e_.home == Home::cluster ? cells.on_peer(block) : cells;
  }

  Author& a_;
  const Exchange& e_;
  Pointer<u32> first_;
};

Value<bool> is_reader(const Author& a, Readers readers) {
  if (readers == Readers::odd_blocks) {
    return a.block % 2 == 1;
  }
  return readers == Readers::odd_words ? (a.word & 1U) == 1U : Value<bool>{true};
}

void make_trip(Author& a, const Exchange& e, const Cells& cells, const Trip& trip) {
  const Value<u32> word = a.word;
  const Value<bool> reads = is_reader(a, e.readers);
  const auto value_of = [&](int cell) { return word + static_cast<u32>(cell); };
  const auto anyhow = [&](FunctionRef<void()> body) { e.cells > 3 ? body() : a.diverge(body); };
  a.dawdle();
  anyhow([&] { cells.write(value_of, false); });
  if (e.shift != 0) {
    cells.repeat_after_span(value_of);
  }
  meet(a, e.span, trip);

  a.dawdle();
  std::deque<Var<u32>> seen;
  for (int cell = 0; cell < e.cells; ++cell) {
    seen.emplace_back(0U, "seen");
  }
  a.s.if_(reads, [&] {
    anyhow([&] {
      for (int cell = 0; cell < e.cells; ++cell) {
        seen[cell] = cells.read(cell);
      }
    });
  });
  const auto use = [&] { a.consume({seen.begin(), seen.end()}, e.uses); };
  if (!e.uses_late) {
    use();
  }
  meet_after_reads(a, e.span, trip);

  // What was read last is overwritten first, and by a block that has no loads to hold it up.
  a.s.if_(e.readers == Readers::odd_blocks ? !reads : Value<bool>{true},
          [&] { cells.write([](int) { return Value<u32>{rubbish}; }, true); });
  if (e.uses_late) {
    use();
  }
}

}  // namespace

void exchange_cells(Author& a) {
  const Exchange e = draw(a);
  a.note("exchange");
  if (e.home == Home::cluster) {
    a.note(e.pushes ? "store to a peer" : "load from a peer");
  }
  if (e.is_spread && e.cells > 3) {
    a.note("many slow loads");
  }
  if (e.atomically != Atomically::never) {
    a.note("atomic load, store or exchange");
  }
  const Cells cells{a, e};
  a.repeat(e.trips, [&](const Trip& trip) { make_trip(a, e, cells, trip); });
  a.on_host(e);
}

}  // namespace concurrent
