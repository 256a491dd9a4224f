// The threads of a span combine their words in a few cells, in an order that does not matter.
module;
#include <algorithm>
#include <iterator>
#include <vector>

module concurrent;

import :author;

namespace concurrent {
namespace {

constexpr int cells_per_span = 4;

/// Small enough that the sum of a group's stays subnormal, and so exact.
constexpr u32 subnormal_bits = 0xFFF;

enum class Means : u8 { instruction, subnormals, compare_exchange, lock };

struct Combination {
  int span = 0;
  Means means = Means::instruction;
  AtomicOp op = AtomicOp::add;
  bool is_global = false;

  /// Loops that retry are left to one lane of each warp, and to one cell.
  [[nodiscard]] bool by_leaders() const { return means >= Means::compare_exchange; }
  [[nodiscard]] int cells() const { return by_leaders() ? 1 : cells_per_span; }
  [[nodiscard]] u32 identity() const {
    return op == AtomicOp::min || op == AtomicOp::bit_and ? ~0U : 0U;
  }

  [[nodiscard]] u32 combine(u32 total, u32 word) const {
    if (means == Means::subnormals) {
      return is_global ? 0 : total + (word & subnormal_bits);
    }
    switch (op) {
      case AtomicOp::min:
        return std::min(total, word);
      case AtomicOp::max:
        return std::max(total, word);
      case AtomicOp::bit_and:
        return total & word;
      case AtomicOp::bit_or:
        return total | word;
      case AtomicOp::bit_xor:
        return total ^ word;
      default:
        return total + word;
    }
  }

  void operator()(Words& words) const {
    for (int first = 0; first < std::ssize(words); first += span) {
      Words totals(cells(), identity());
      for (int i = 0; i < span; i += by_leaders() ? warp_size : 1) {
        totals[i % cells()] = combine(totals[i % cells()], words[first + i]);
      }
      for (int i = 0; i < span; ++i) {
        words[first + i] = mix(words[first + i], totals[(i + 1) % cells()]);
      }
    }
  }
};

void add_by_compare_exchange(Author& a, const Pointer<u32>& cell, const Ordering& ordering) {
  a.note("compare-exchange loop");
  Var<u32> expected = 0U;
  a.retry([&] {
    const Value<u32> guess = expected;
    expected = atomic_compare_exchange(cell, guess, guess + a.word, ordering);
    return expected == guess;
  });
}

void add_under_lock(Author& a, const Pointer<u32>& cell, MemoryScope scope) {
  a.note("lock");
  const Pointer<u32> lock = cell + 1;
  const Ordering taking{a.weakens("acquire relaxed") ? MemoryOrder::relaxed : MemoryOrder::acquire,
                        scope};
  const Ordering giving{a.weakens("release relaxed") ? MemoryOrder::relaxed : MemoryOrder::release,
                        scope};
  a.retry([&] { return atomic_compare_exchange(lock, 0U, 1U, taking) == 0U; });
  cell.store(cell.load() + a.word);
  atomic_store(lock, 0U, giving);
}

void contribute(Author& a, const Combination& c, const Pointer<u32>& cells) {
  const MemoryScope scope = scope_for(a, c.span);
  const Ordering ordering{a.random.among({MemoryOrder::relaxed, MemoryOrder::relaxed,
                                          MemoryOrder::release, MemoryOrder::acq_rel}),
                          scope};
  const Pointer<u32> cell = cells + a.thread % c.cells();
  if (c.means == Means::instruction) {
    a.note("atomic arithmetic");
    a.diverge([&] { atomic(c.op, cell, a.word.read(), ordering); });
  } else if (c.means == Means::subnormals) {
    a.note(c.is_global                ? "subnormal atomic add in global memory"
           : c.span > a.group.threads ? "subnormal atomic add on a peer"
                                      : "subnormal atomic add in shared memory");
    atomic_add(Pointer<f32>{cell}, bit_cast<f32>(a.word & subnormal_bits), ordering);
  } else {
    a.s.if_(a.lane == 0, [&] {
      c.means == Means::lock ? add_under_lock(a, cell, scope)
                             : add_by_compare_exchange(a, cell, ordering);
    });
  }
}

}  // namespace

void combine_atomically(Author& a) {
  Combination c{.span = a.any_span()};
  c.means = a.random.among({Means::instruction, Means::instruction, Means::subnormals,
                            Means::compare_exchange, Means::lock});
  if (c.means == Means::instruction) {
    c.op = a.random.among({AtomicOp::add, AtomicOp::add, AtomicOp::min, AtomicOp::max,
                           AtomicOp::bit_and, AtomicOp::bit_or, AtomicOp::bit_xor});
  }
  const bool crosses_blocks = c.span > a.group.threads;
  c.is_global = (crosses_blocks && !a.group.is_cluster) || a.random.chance(45);

  const int words = a.group.size() / c.span * cells_per_span;
  const Pointer<u32> own =
      (c.is_global ? a.global(words) : a.shared(words)) + a.member / c.span * cells_per_span;
  const bool is_on_peer = crosses_blocks && !c.is_global;
  if (is_on_peer) {
    a.note("atomic on a peer");
  }
  const Pointer<u32> cells = is_on_peer ? own.on_peer(0) : own;

  const Value<i32> place = a.member % c.span;
  a.s.if_(place < cells_per_span, [&] { (own + place).store(c.identity()); });
  meet(a, c.span);
  a.dawdle();
  contribute(a, c, cells);
  meet(a, c.span);
  a.absorb((cells + (place + 1) % c.cells()).load());
  a.on_host(c);
}

}  // namespace concurrent
