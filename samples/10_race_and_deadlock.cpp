// Lesson 10: finding a race and a deadlock.
//
// On a GPU, a race gives right answers until the day that it does not, and a deadlock says nothing
// at all. The simulator reports a race because nothing forbids it, whatever this run's values were.
// Both kernels here have a switch for their bug. Only the cured ones go to the lesson's device.
//
// Given a file's name, this also writes the deadlock's trace there, for Perfetto.
#include <cstdio>
#include <fstream>
#include <numeric>
#include <string>
#include <vector>

import cubist;
import cubist.inspect;
import samples.lesson;

using namespace cubist;

namespace {

constexpr int count = 128;

// Turns an array round where it lies in shared memory.
void reverse(Scope& s, In<i32> x, Out<i32> y, bool has_bug) {
  s.grid(1, count);
  const auto buffer = s.shared<i32>("buffer", count);
  const auto i = s.thread_index();
  buffer(i) = x(i);
  s.sync_block();

  const auto opposite = buffer(count - 1 - i);
  if (!has_bug) {
    s.sync_block();  // without it, a thread may overwrite what another has yet to read
  }
  buffer(i) = opposite;
  y(i) = buffer(i);
}

// A ring of one slot, by hand: warp 0 fills it, and warp 1 empties it.
void relay(Scope& s, In<i32> x, Out<i32> y, bool has_bug) {
  s.grid(1, 2 * warp_size);
  const auto slot = s.shared<i32>("slot", warp_size);
  const MBarrier full = s.mbarrier("full", warp_size);

  // Only the consumer's warp arrives here, so a count of the whole block is never reached.
  const MBarrier empty = s.mbarrier("empty", has_bug ? s.block_size() : warp_size);

  for (const auto turn : s.range(count / warp_size)) {
    const auto i = turn * warp_size + s.lane();
    const auto parity = cast<u32>(turn % 2);
    const auto produce = [&] {
      empty.wait(parity ^ 1);  // passes at once in the first turn
      slot(s.lane()) = x(i);
      full.arrive();
    };
    const auto consume = [&] {
      full.wait(parity);
      y(i) = slot(s.lane());
      empty.arrive();
    };
    s.if_(s.warp() == 0, produce, consume);
  }
}

/// A launch on the simulator would throw a `HazardError`. `simulate` gives the verdict as a value.
Verdict diagnose(const Program& program) {
  const Device host = Device::simulator();
  const Tensor x = host.upload(std::vector<i32>(count));
  const Tensor y = host.allocate(DType::i32, {count});
  Verdict verdict = simulate(program, {.trace = true}, x, y);
  std::printf("\n%s\n", describe(verdict).c_str());
  return verdict;
}

bool shows(const Verdict& verdict, Hazard hazard) {
  return verdict.report && verdict.report->hazard == hazard;
}

}  // namespace

int main(int argc, char** argv) {
  samples::Lesson lesson{"Lesson 10: a race and a deadlock"};
  const TensorSpec vector = shape(count);

  // The report names the element, both threads, both lines and the usual cure.
  const Verdict race = diagnose(expand({{.name = "reverse"}}, reverse, vector, vector, true));
  lesson.expect(shows(race, Hazard::data_race), "the race is found");

  // This one says who waits for what, and how far each barrier has counted.
  const Verdict deadlock = diagnose(expand({{.name = "relay"}}, relay, vector, vector, true));
  lesson.expect(shows(deadlock, Hazard::deadlock), "the deadlock is found");
  if (argc > 1) {
    std::ofstream file(argv[1]);
    file << to_trace_json(deadlock.events);
    lesson.expect(file.flush().good(), std::string("writing ") + argv[1]);
  }

  const Device& device = lesson.device;
  std::vector<i32> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  const Tensor x = device.upload(numbers);
  const Tensor y = lesson.output(DType::i32, {count});

  compile(device, reverse, x, y, false)(x, y);
  lesson.expect(device.download<i32>(y) == std::vector(numbers.rbegin(), numbers.rend()),
                "with a barrier, the numbers are reversed");
  compile(device, relay, x, y, false)(x, y);
  lesson.expect(device.download<i32>(y) == numbers, "with the right count, they are relayed");
  return lesson.status();
}
