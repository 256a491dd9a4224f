// Nested branches and loops that the threads' words steer, and a warp operation after them.
module;
#include <iterator>
#include <vector>

module concurrent;

import :author;

namespace concurrent {
namespace {

enum class Kind : u8 { stir, swap, tally, branch, loop, leave, skip };

struct Statement;
using Statements = std::vector<Statement>;

struct Statement {
  Kind kind = Kind::stir;
  u32 bit = 0;  ///< of the word, which steers it
  Statements body;
  Statements otherwise;
};

Statements draw(Random& random, int depth, bool is_in_loop) {
  Statements statements(1 + random.below(2));
  for (Statement& statement : statements) {
    statement.bit = 4 + random.below(24);
    if (depth > 0 && (&statement == &statements.front() || random.chance(20))) {
      statement.kind = random.among({Kind::branch, Kind::loop});
      statement.body = draw(random, depth - 1, is_in_loop || statement.kind == Kind::loop);
      if (statement.kind == Kind::branch) {
        statement.otherwise = draw(random, random.below(depth), is_in_loop);
      }
    } else if (is_in_loop && random.chance(35)) {
      statement.kind = random.among({Kind::leave, Kind::skip});
    } else {
      statement.kind = random.among({Kind::stir, Kind::swap, Kind::tally});
    }
  }
  return statements;
}

/// A cell of the thread's own, and one to which its whole warp adds.
struct Places {
  Pointer<u32> own;
  Pointer<u32> tally;
};

void record(Author& a, const Statements& statements, const Places& places) {
  for (const Statement& statement : statements) {
    const Value<u32> bits = a.word >> statement.bit;
    const Value<bool> is_set = (bits & 1U) == 1U;
    a.absorb(statement.bit);
    switch (statement.kind) {
      case Kind::stir:
        break;
      case Kind::swap:
        a.absorb(places.own.load());
        places.own.store(bits);
        break;
      case Kind::tally:
        atomic_add(places.tally, bits, {.scope = MemoryScope::block});
        break;
      case Kind::branch:
        a.s.if_(
            is_set, [&] { record(a, statement.body, places); },
            [&] { record(a, statement.otherwise, places); });
        break;
      case Kind::loop:
        for ([[maybe_unused]] const auto trip : a.s.range(cast<i32>(bits & 3U))) {
          record(a, statement.body, places);
        }
        break;
      case Kind::leave:
        a.s.if_(is_set, [&] { at_expansion(a.s).break_(); });
        break;
      case Kind::skip:
        a.s.if_(is_set, [&] { at_expansion(a.s).continue_(); });
        break;
    }
  }
}

struct HostThread {
  u32& word;
  u32& tally;
  u32 own = 0;

  /// Returns `leave` or `skip` if one of them cut the statements short, and else `stir`.
  Kind run(const Statements& statements) {
    for (const Statement& statement : statements) {
      if (const Kind end = run(statement); end != Kind::stir) {
        return end;
      }
    }
    return Kind::stir;
  }

  Kind run(const Statement& statement) {
    const u32 bits = word >> statement.bit;
    word = mix(word, statement.bit);
    switch (statement.kind) {
      case Kind::stir:
        break;
      case Kind::swap:
        word = mix(word, own);
        own = bits;
        break;
      case Kind::tally:
        tally += bits;
        break;
      case Kind::branch:
        return run(bits % 2 == 1 ? statement.body : statement.otherwise);
      case Kind::loop:
        for (u32 trip = 0; trip < bits % 4; ++trip) {
          if (run(statement.body) == Kind::leave) {
            break;
          }
        }
        break;
      case Kind::leave:
      case Kind::skip:
        return bits % 2 == 1 ? statement.kind : Kind::stir;
    }
    return Kind::stir;
  }
};

}  // namespace

void branch_apart(Author& a) {
  a.note("nested divergence");
  const Statements statements = draw(a.random, a.random.among({2, 3, 4}), false);
  const Pointer<u32> cells = a.random.chance(50) ? a.shared(2 * a.group.threads) + 2 * a.thread
                                                 : a.global(2 * a.group.size()) + 2 * a.member;
  const Places places{.own = cells, .tally = cells + (1 - 2 * a.lane)};
  cells.store(Line<u32, 2>{0U});
  meet(a, warp_size);
  record(a, statements, places);
  const Value<u32> neighbour = shuffle_xor(a.word.read(), 1);
  meet(a, warp_size);
  a.absorb(neighbour + places.tally.load());

  a.on_host([=](Words& words) {
    Words tallies(words.size() / warp_size);
    for (int member = 0; member < std::ssize(words); ++member) {
      HostThread{.word = words[member], .tally = tallies[member / warp_size]}.run(statements);
    }
    const Words before = words;
    for (int member = 0; member < std::ssize(words); ++member) {
      words[member] = mix(words[member], before[member ^ 1] + tallies[member / warp_size]);
    }
  });
}

}  // namespace concurrent
