// Lesson 12: tuning a kernel of your own.
//
// Whatever a kernel takes as a host value is a choice that can be measured. Each choice makes a
// candidate; the judge throws out the wrong ones and times the rest, and a table remembers the
// winner for this card. Run the lesson twice: the second run judges nothing.
#include <algorithm>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

import cubist.reference;
import cubist;
import cubist.dispatch;
import samples.lesson;

using namespace cubist;

namespace {

struct Config {
  int threads = 128;
  int each = 1;  // elements for each thread
  bool forgets_tail = false;
};

void square(Scope& s, In<f32> x, Config config, Out<f32> y) {
  const Size count = y.extent(0);
  const int tile = config.threads * config.each;
  s.grid(config.forgets_tail ? count / tile : ceil_div(count, tile), config.threads);
  for (int step = 0; step < config.each; ++step) {
    const auto i = s.block_index() * tile + step * config.threads + s.thread_index();
    const auto value = x.load_or({i}, 0);
    y.store_if({i}, value * value);
  }
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 12: tuning"};
  const Device& device = lesson.device;

  // A candidate is a name, and a function that gives its program. Nothing is compiled yet.
  std::vector<Candidate> candidates;
  const auto add = [&](const std::string& name, Config config) {
    candidates.push_back({name, [=] { return expand(device.target(), square, config); }});
  };
  for (const int threads : {128, 512}) {
    for (const int each : {1, 4}) {
      add(std::to_string(threads) + " x " + std::to_string(each), {threads, each});
    }
  }
  // This one does less work than the others, so a stopwatch alone might well choose it.
  add("careless", {.threads = 512, .each = 4, .forgets_tail = true});
  const TunedKernel kernel(device, "lesson 12: square", candidates);

  const Tensor host = reference::random_integers(DType::f32, {lesson.size(5'000, 50'000'000)}, 1);
  const Tensor x = device.upload(host);
  const Tensor y = lesson.output(DType::f32, x.extents());

  // Only this call ever measures. It works on copies, so x and y stay as they are. On the
  // simulator the checks are real, but the times are those of simulating.
  const TableEntry entry = kernel.tune({.progress = print_progress}, x, y);
  std::fputs(describe(entry).c_str(), stdout);
  const Score& last = entry.scores.back();
  lesson.expect(last.name == "careless" && last.standing == Standing::wrong,
                "the careless candidate is thrown out");

  // A call looks its arguments up in the table. Another size takes the nearest entry's winner.
  kernel(x, y);
  std::vector<f64> expected = reference::values_of(host);
  std::ranges::transform(expected, expected.begin(), [](f64 value) { return value * value; });
  lesson.expect(reference::values_of(lesson.on_host(y)) == expected, "the squares");
  lesson.expect(kernel.pick(x.slice(0, 0, 1000), y.slice(0, 0, 1000)) == kernel.pick(x, y),
                "a size that was not tuned also runs " + kernel.pick(x, y));
  lesson.time(2.0 * static_cast<f64>(x.size_bytes()), "TB/s",
              [&](Stream stream) { kernel.launch({.stream = stream}, x, y); });
  std::printf("        the table is %s\n", table_path(device).c_str());
  return lesson.status();
}
