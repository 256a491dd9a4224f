// A loop of wgmma groups, two to a trip, that stay in flight while the next operands are fetched.
module;
#include <deque>
#include <iterator>
#include <type_traits>
#include <vector>

module concurrent;

import :author;

namespace concurrent {
namespace {

/// Operands of A in shared memory, each with a row of four words for every thread.
constexpr int parts = 4;

enum class Reader : u8 { load, load_matrix, descriptor };

/// When a group's operands are fetched into registers.
enum class Fetch : u8 { just_before, at_the_top, once_for_both, during_the_last };

struct Products {
  int threads = 0;
  int columns = 0;
  bool is_float = false;
  int trips = 0;
  int chain = 0;  ///< instructions in each group
  Reader reader = Reader::load;
  Fetch fetch = Fetch::just_before;

  /// Float operands are all 1 or -1, so that their sums are exact in any order.
  [[nodiscard]] u32 kept_bits() const { return is_float ? 0x80008000 : ~0U; }
  [[nodiscard]] u32 set_bits() const { return is_float ? 0x3F803F80 : 0; }

  [[nodiscard]] u32 element(u32 word, int salt) const {
    return (mix(word + salt, 0) & kept_bits()) | set_bits();
  }

  [[nodiscard]] u32 dot(u32 a, u32 b) const {
    const u32 signs = a ^ b;
    return is_float ? 2 - (signs >> 14U & 2U) - (signs >> 30U & 2U) : dot_of_bytes(a, b);
  }

  /// Word `k` of a row of A, from the words of the warpgroup's threads.
  [[nodiscard]] u32 a_word(const u32* words, int part, int row, int k) const {
    const int warp = row / 16 * warp_size;
    const int matrix = row / 8 % 2 + k / 4 * 2;
    if (reader == Reader::load) {
      return element(words[warp + row % 8 * 4 + k % 4], 4 * part + matrix);
    }
    const int owner =
        reader == Reader::load_matrix ? warp + matrix * 8 + row % 8 : k / 4 * 64 + row;
    return element(words[owner], 4 * part + k % 4);
  }

  /// B's rows of four words are shared out among the block's threads.
  [[nodiscard]] u32 b_word(const u32* block, int column, int k) const {
    const int row = k / 4 * columns + column;
    return element(block[row % threads], 4 * (parts + row / threads) + k % 4);
  }

  void operator()(Words& words) const {
    std::vector<u32> times(parts);
    for (int turn = 0; turn < 2 * trips; ++turn) {
      for (int link = 0; link < chain; ++link) {
        ++times[((fetch == Fetch::once_for_both ? turn / 2 * 2 : turn) + link) % parts];
      }
    }
    const Words before = words;
    for (int member = 0; member < std::ssize(words); ++member) {
      const int thread = member % warpgroup_size;
      for (int i = 0; i < columns / 2; ++i) {
        const int row = thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8;
        const int column = i / 4 * 8 + thread % 4 * 2 + i % 2;
        u32 total = 0;
        for (int k = 0; k < 8; ++k) {
          const u32 b = b_word(&before[member / threads * threads], column, k);
          for (int part = 0; part < parts; ++part) {
            total += times[part] * dot(a_word(&before[member - thread], part, row, k), b);
          }
        }
        words[member] = 3 * words[member] + total;
      }
    }
  }
};

using Fragment = Line<u32, 4>;
using Fragments = std::vector<Fragment>;

template <class T, int Columns>
class Multiplier {
 public:
  Multiplier(Author& a, const Products& p)
      : a_(a),
        p_(p),
        left_(a.shared(parts * 4 * p.threads)),
        right_(a.shared(4 * p.threads * rows_of_b())),
        pending_(a.random.among({0, 1, 1, 1})) {}

  void run() {
    const Value<u32> word = a_.word;
    write_operands([&](int salt) {
      return (mix(word + static_cast<u32>(salt), 0U) & p_.kept_bits()) | p_.set_bits();
    });
    fence_proxies(a_);
    meet(a_, p_.threads);
    loop();
    if (!a_.weakens("last wgmma wait dropped")) {
      wgmma_wait();
    }
    meet(a_, p_.threads);
    write_operands([](int) { return Value<u32>{rubbish}; });
    const Sums sums = sums_.read();
    for (int i = 0; i < Sums::size; ++i) {
      a_.word = a_.word * 3U + cast<u32>(cast<i32>(sums[i]));
    }
  }

 private:
  using Sums = Line<AccumulatorOf<T>, Columns / 2>;
  using Operands = std::deque<Var<Fragment>>;

  [[nodiscard]] int rows_of_b() const { return (2 * Columns + p_.threads - 1) / p_.threads; }

  void write_operands(FunctionRef<Value<u32>(int)> element) const {
    for (int i = 0; i < parts + rows_of_b(); ++i) {
      const Pointer<u32> rows =
          i < parts ? left_ + 4 * p_.threads * i : right_ + 4 * p_.threads * (i - parts);
      (rows + 4 * a_.thread).store(Fragment::generate([&](int j) { return element(4 * i + j); }));
    }
  }

  [[nodiscard]] Pointer<u32> row_of(const Value<i32>& part, const Value<i32>& thread) const {
    return left_ + 4 * (part % parts * p_.threads + thread);
  }

  [[nodiscard]] Fragments fetch(const Value<i32>& turn) const {
    Fragments fragments;
    for (int link = 0; link < p_.chain; ++link) {
      const Pointer<u32> row = row_of(turn + link, a_.thread);
      fragments.push_back(p_.reader == Reader::load ? row.load<4>() : load_matrix<4>(row));
    }
    return fragments;
  }

  static void assign(Operands& operands, const Fragments& fragments) {
    for (int link = 0; link < std::ssize(fragments); ++link) {
      if (link == std::ssize(operands)) {
        at_expansion(operands).emplace_back(fragments[link], "a");
      } else {
        operands[link] = fragments[link];
      }
    }
  }

  void issue(const Operands& operands, const Value<i32>& turn) {
    const MatrixDescriptor b =
        matrix_descriptor(right_, {.leading_bytes = 16 * Columns, .stride_bytes = 128});
    if (!at_expansion(a_).random.chance(30) || !a_.weakens("wgmma fence dropped")) {
      wgmma_fence();
    }
    for (int link = 0; link < p_.chain; ++link) {
      if (p_.reader == Reader::descriptor) {
        const Pointer<u32> rows = row_of(turn + link, a_.s.warp() / 4 * warpgroup_size);
        wgmma<T>(sums_, matrix_descriptor(rows, {.leading_bytes = 1024, .stride_bytes = 128}), b);
      } else {
        wgmma<T>(sums_, operands[link], b);
      }
    }
    wgmma_commit();
  }

  void wait() const {
    const bool raises = at_expansion(a_).random.chance(50) && a_.weakens("wgmma wait count raised");
    wgmma_wait(pending_ + (raises ? 1 : 0));
  }

  /// The two groups of a trip have operands of their own, declared in the loop or before it.
  void loop() {
    std::deque<Operands> outer(2);
    Operands carried;
    const bool in_registers = p_.reader != Reader::descriptor;
    const bool are_outer = a_.random.chance(40);
    if (in_registers && are_outer) {
      for (Operands& operands : outer) {
        assign(operands, Fragments(p_.chain, Fragment{0U}));
      }
    }
    if (p_.fetch == Fetch::during_the_last) {
      assign(carried, fetch(0));
    }
    if (pending_ > 0) {
      a_.note(in_registers ? "wgmma with registers in flight" : "wgmma groups in flight");
    }
    // ptxas often runs the products one at a time if the loop might have no trip.
    const Value<i32> trips = a_.random.chance(20) ? a_.unknown(p_.trips) : Value<i32>{p_.trips};
    for (const auto trip : a_.s.range(trips).unroll(a_.random.among({1, 1, 1, 2}))) {
      std::deque<Operands> inner(2);
      std::vector<Fragments> ahead;
      if (p_.fetch == Fetch::at_the_top || p_.fetch == Fetch::once_for_both) {
        ahead.push_back(fetch(2 * trip));
        ahead.push_back(p_.fetch == Fetch::at_the_top ? fetch(2 * trip + 1) : ahead.front());
      }
      for (int half = 0; half < 2; ++half) {
        const Value<i32> turn = 2 * trip + half;
        Operands& operands = (are_outer ? outer : inner)[half];
        if (p_.fetch == Fetch::during_the_last) {
          assign(operands, Fragments(carried.begin(), carried.end()));
        } else if (in_registers) {
          assign(operands, ahead.empty() ? fetch(turn) : ahead[half]);
        }
        issue(operands, turn);
        if (p_.fetch == Fetch::during_the_last) {
          assign(carried, fetch(turn + 1));
        }
        wait();
      }
    }
  }

  Author& a_;
  const Products& p_;
  Pointer<u32> left_;
  Pointer<u32> right_;
  int pending_;
  Var<Sums> sums_{Sums{0}, "sums"};
};

template <class T, int Columns>
void multiply_as(Author& a) {
  Products p{.threads = a.group.threads, .columns = Columns, .is_float = std::is_same_v<T, bf16>};
  p.trips = a.random.among({2, 3, 4});
  p.chain = a.random.among({1, 2, 4});
  p.reader = a.random.among({Reader::load, Reader::load, Reader::load_matrix, Reader::descriptor});
  if (p.reader != Reader::descriptor) {
    p.fetch = a.random.among({Fetch::just_before, Fetch::at_the_top, Fetch::at_the_top,
                              Fetch::once_for_both, Fetch::during_the_last});
  }
  a.note("wgmma");
  Multiplier<T, Columns>{a, p}.run();
  a.on_host(p);
}

}  // namespace

void multiply(Author& a) {
  a.random.among(
      {multiply_as<u8, 16>, multiply_as<u8, 64>, multiply_as<bf16, 32>, multiply_as<bf16, 128>})(a);
}

}  // namespace concurrent
