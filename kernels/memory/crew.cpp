module;
#include <algorithm>
#include <functional>
#include <span>
#include <vector>

module cubist.kernels.memory;

import :crew;

namespace cubist::memory {
namespace {

/// A state for each warp of each crew, in shared memory.
class Board {
 public:
  Board(Scope& s, int words, int crews, int warps)
      : cells_(s.shared<u32>("partials", words, warps, crews)), words_(words) {}

  [[nodiscard]] Board on_peer(const Value<i32>& rank) const {
    Board board = *this;
    board.cells_ = cells_.on_peer(rank);
    return board;
  }

  void write(const Value<i32>& crew, const Value<i32>& warp, const State& state) const {
    for (int word = 0; word < words_; ++word) {
      cells_(word, warp, crew) = state.words[word];
    }
  }

  [[nodiscard]] State read(const Value<i32>& crew, const Value<i32>& warp) const {
    State state;
    for (int word = 0; word < words_; ++word) {
      state.words.push_back(cells_(word, warp, crew));
    }
    return state;
  }

 private:
  InOut<u32, 3> cells_;
  int words_;
};

}  // namespace

State State::of(const UntypedLine& line) {
  return {line.reinterpreted(DType::u32).values<u32>()};
}

UntypedLine State::as(DType dtype) const {
  return UntypedLine{words}.reinterpreted(dtype);
}

State State::joined(std::span<const State> parts) {
  State whole;
  for (const State& part : parts) {
    for (const Value<u32>& word : part.words) {
      whole.words.push_back(word);
    }
  }
  return whole;
}

std::vector<State> State::split(int parts) const {
  std::vector<State> pieces(parts);
  for (int word = 0; word < size(); ++word) {
    pieces[word / (size() / parts)].words.push_back(words[word]);
  }
  return pieces;
}

Combine side_by_side(const Combine& combine, int parts) {
  return [=](const State& a, const State& b) {
    std::vector<State> results = a.split(parts);
    const std::vector<State> later = b.split(parts);
    for (int part = 0; part < parts; ++part) {
      results[part] = combine(results[part], later[part]);
    }
    return State::joined(results);
  };
}

State combine_all(std::span<const State> states, const Combine& combine) {
  if (states.size() == 1) {
    return states.front();
  }
  const State first = combine_all(states.first(states.size() / 2), combine);
  return combine(first, combine_all(states.subspan(states.size() / 2), combine));
}

Crew::Crew(Scope& s, const CrewShape& shape)
    : s_(&s),
      shape_(shape),
      lanes_(std::min(shape.members, warp_size / shape.interleave)),
      warps_(shape.members / lanes_),
      index_(s.thread_index() / (shape.members * shape.interleave) * shape.interleave +
             s.thread_index() % shape.interleave),
      local_(s.thread_index() / shape.interleave % shape.members),
      member_(s.cluster_rank() * shape.members + local_) {
  if (shape.cluster > 1) {
    s.cluster_arrive(MemoryOrder::relaxed);  // tells the peers that this block's memory exists
  }
}

State Crew::butterfly(State total, int members, const Combine& combine) const {
  for (int distance = 1; distance < members; distance *= 2) {
    total = combine(total, shuffle_xor(total, distance * shape_.interleave));
  }
  return total;
}

State Crew::reduce(const State& own, const Combine& combine) const {
  State of_warp = butterfly(own, lanes_, combine);
  const int warps = warps_ * shape_.cluster;
  if (warps == 1) {
    return of_warp;
  }
  const Board board{*s_, own.size(), shape_.crews(), warps};
  const Value<i32> lane = local_ % lanes_;
  if (shape_.cluster > 1) {
    s_->cluster_wait();
    s_->if_(lane < shape_.cluster,
            [&] { board.on_peer(lane).write(index_, member_ / lanes_, of_warp); });
    s_->sync_cluster();
  } else {
    s_->if_(lane == 0, [&] { board.write(index_, local_ / lanes_, of_warp); });
    s_->sync_block();
  }
  const int readers = std::min(lanes_, warps);
  std::vector<State> share;
  for (int first = 0; first < warps; first += readers) {
    share.push_back(board.read(index_, lane % readers + first));
  }
  return butterfly(combine_all(share, combine), readers, combine);
}

Crew::Scanned Crew::scan(const State& own, const State& identity, const Combine& combine) const {
  const Value<i32> lane = local_ % lanes_;
  const int step = shape_.interleave;
  State through = own;
  for (int distance = 1; distance < lanes_; distance *= 2) {
    through =
        select(lane >= distance, combine(shuffle_up(through, distance * step), through), through);
  }
  const State in_warp =
      lanes_ == 1 ? identity : select(lane > 0, shuffle_up(through, step), identity);
  if (warps_ == 1) {
    return {in_warp, shuffle(through, s_->lane() + (lanes_ - 1 - lane) * step)};
  }
  const Board board{*s_, own.size(), shape_.crews(), warps_};
  const Value<i32> warp = local_ / lanes_;
  s_->if_(lane == lanes_ - 1, [&] { board.write(index_, warp, through); });
  s_->sync_block();
  State earlier_warps = identity;
  State total = board.read(index_, 0);
  for (int next = 1; next < warps_; ++next) {
    earlier_warps = select(warp == next, total, earlier_warps);
    total = combine(total, board.read(index_, next));
  }
  return {combine(earlier_warps, in_warp), total};
}

Mailbox::Mailbox(Scope& s, i64 slots, int words, bool orders)
    : s_(&s),
      cells_(s.zeroed_workspace<u64>("mailbox", slots, words)),
      words_(words),
      orders_(orders) {}

void Mailbox::post(const Value<i64>& slot, const State& state) const {
  for (int word = 0; word < words_; ++word) {
    atomic_store(cells_.pointer(slot, word), cast<u64>(state.words[word]) | (u64{1} << 32),
                 {.order = orders_ && word == 0 ? MemoryOrder::release : MemoryOrder::relaxed});
  }
}

State Mailbox::wait(const Value<i64>& slot) const {
  Var<State> received{State{std::vector<Value<u32>>(words_, 0)}};
  s_->loop([&] {
    State state;
    Value<bool> complete = true;
    for (int word = 0; word < words_; ++word) {
      const Value<u64> cell = atomic_load(
          cells_.pointer(slot, word),
          {.order = orders_ && word == 0 ? MemoryOrder::acquire : MemoryOrder::relaxed});
      state.words.push_back(cast<u32>(cell));
      complete = complete & (cell >> 32 != 0);
    }
    received = state;
    s_->if_(complete, [&] { s_->break_(); });
  });
  return received.read();
}

}  // namespace cubist::memory
