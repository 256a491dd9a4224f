// Operations across a warp's lanes.
module;
#include <array>
#include <functional>
#include <iterator>
#include <vector>

module concurrent;

import :author;

namespace concurrent {
namespace {

/// Adds the host's step in which each lane absorbs `learn(its warp's words, lane)`.
void each_lane_absorbs(Author& a, const std::function<u32(const u32*, int)>& learn) {
  a.on_host([=](Words& words) {
    const Words before = words;
    for (int member = 0; member < std::ssize(words); ++member) {
      const int lane = member % warp_size;
      words[member] = mix(words[member], learn(&before[member - lane], lane));
    }
  });
}

void shuffle_words(Author& a) {
  a.note("shuffle");
  const int mode = a.random.below(4);
  const int distance = 1 + a.random.below(warp_size - 1);
  const Value<u32> word = a.word;
  a.absorb(mode == 0   ? shuffle(word, cast<i32>(word >> 27U))
           : mode == 1 ? shuffle_xor(word, distance)
           : mode == 2 ? shuffle_up(word, distance)
                       : shuffle_down(word, distance));
  each_lane_absorbs(a, [=](const u32* warp, int lane) {
    const std::array sources{static_cast<int>(warp[lane] >> 27U), lane ^ distance, lane - distance,
                             lane + distance};
    const int source = sources.at(mode);
    return warp[source >= 0 && source < warp_size ? source : lane];
  });
}

void vote(Author& a) {
  a.note("ballot and elect");
  const Value<u32> votes = ballot((a.word & 256U) != 0U);
  a.absorb(votes + popcount(ballot(elect())));
  each_lane_absorbs(a, [](const u32* warp, int) {
    u32 bits = 0;
    for (u32 lane = 0; lane < warp_size; ++lane) {
      bits |= (warp[lane] >> 8U & 1U) << lane;
    }
    return bits + 1;
  });
}

/// Register `i` of each fragment holds the lane's word plus `i`.
Line<u32, 4> fragment_of(const Author& a) {
  return Line<u32, 4>::generate([&](int i) { return a.word + static_cast<u32>(i); });
}

void multiply_in_warp(Author& a) {
  a.note("mma.sync");
  const Line<u32, 4> words = fragment_of(a);
  a.absorb(cast<u32>(sum(mma_sync<u8>(words, {words[0], words[1]}, Line<i32, 4>{0}))));
  each_lane_absorbs(a, [](const u32* warp, int lane) {
    u32 total = 0;
    for (int i = 0; i < 4; ++i) {
      const int column = lane % 4 * 2 + i % 2;
      for (int k = 0; k < 8; ++k) {
        total += dot_of_bytes(warp[lane / 4 * 4 + k % 4] + (i / 2 + k / 4 * 2),
                              warp[column * 4 + k % 4] + k / 4);
      }
    }
    return total;
  });
}

/// Each lane has a row of four words. One side moves rows, and the other matrices.
void move_matrices(Author& a) {
  const bool stores_matrices = a.random.chance(50);
  const int uses = a.random.among({1, 2});
  a.note(stores_matrices ? "stmatrix" : "ldmatrix");
  const Pointer<u32> row = a.shared(4 * a.group.threads) + 4 * a.thread;
  const auto write = [&](const Line<u32, 4>& words) {
    stores_matrices ? store_matrix(row, words) : row.store(words);
  };
  write(fragment_of(a));
  meet(a, warp_size);
  const Line<u32, 4> seen = stores_matrices ? row.load<4>() : load_matrix<4>(row);
  meet_after_reads(a, warp_size);
  write(Line<u32, 4>{rubbish});
  a.consume({seen[0], seen[1], seen[2], seen[3]}, uses);

  a.on_host([=](Words& words) {
    const Words before = words;
    for (int member = 0; member < std::ssize(words); ++member) {
      const int lane = member % warp_size;
      const u32* const warp = &before[member - lane];
      for (int use = 0; use < 4 * uses; ++use) {
        const int i = use % 4;
        words[member] = mix(words[member], stores_matrices ? warp[lane % 8 * 4 + i] + lane / 8
                                                           : warp[8 * i + lane / 4] + lane % 4);
      }
    }
  });
}

}  // namespace

void use_warp(Author& a) {
  a.random.among(
      {shuffle_words, shuffle_words, vote, multiply_in_warp, move_matrices, move_matrices})(a);
}

}  // namespace concurrent
