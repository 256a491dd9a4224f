module;
#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

module cubist.fuzz;

namespace cubist::fuzz {

using ir::ExpressionKind;
using ir::Opcode;
using ir::ValueId;

Harness::Harness() {
  argument({.name = "samples", .type = DType::u64, .rank = 1});
  argument({.name = "out", .type = DType::u64, .rank = 1, .access = Access::in_out});
  const int scalar = argument({.name = "limit", .type = DType::i32, .is_tensor = false});
  limit_ = expression({.kind = ExpressionKind::scalar, .argument = scalar});
  require(expression({.constant = 0}), ExpressionKind::less_equal, limit_);
  require(limit_, ExpressionKind::less_equal, expression({.constant = max_limit}));
}

void Harness::begin(const std::string& name, int block_size, int blocks, int words) {
  begin_kernel(name, block_size, blocks);
  addresses_.clear();
  for (const int tensor : {0, 1}) {
    addresses_.push_back(
        parameter(DType::u64, expression({.kind = ExpressionKind::address, .argument = tensor})));
  }
  words_ = words;
  first_word_ = output_words_;
  output_words_ += i64{block_size} * blocks * words;
}

ValueId Harness::global_thread() {
  const ValueId block = value(Opcode::block_index, DType::i32);
  const ValueId first = binary(Opcode::multiply, block, value(Opcode::block_size, DType::i32));
  return binary(Opcode::add, first, thread());
}

ValueId Harness::limit_parameter() {
  return parameter(DType::i32, limit_);
}

ValueId Harness::word_address(int argument, i64 first, ValueId position) {
  const ValueId word = binary(Opcode::add, convert(DType::u64, position), first);
  return binary(Opcode::add, addresses_[argument], binary(Opcode::multiply, word, 8));
}

ValueId Harness::sample_address(DType type, ValueId position) {
  return word_address(0, static_cast<i64>(type) * sample_count, position);
}

ValueId Harness::load_sample(DType type, ValueId position) {
  return value(Opcode::load, type, {sample_address(type, position)},
               ir::MemoryAccess{.space = ir::Space::global, .read_only = true});
}

ValueId Harness::output_address(ValueId word) {
  const ValueId row = binary(Opcode::multiply, global_thread(), words_);
  return word_address(1, first_word_, binary(Opcode::add, row, word));
}

ValueId Harness::load_word(ValueId word) {
  return value(Opcode::load, DType::u64, {output_address(word)},
               ir::MemoryAccess{.space = ir::Space::global});
}

void Harness::store_word(ValueId word, ValueId bits) {
  effect(Opcode::store, {output_address(word), bits}, ir::MemoryAccess{.space = ir::Space::global});
}

ValueId Harness::bits_of(ValueId x) {
  const DType type = type_of(x);
  const auto same_size =
      static_cast<DType>(ir::index(DType::u8) + std::countr_zero(static_cast<u32>(size_of(type))));
  return convert(DType::u64, type == DType::boolean ? x : value(Opcode::bit_cast, same_size, {x}));
}

std::vector<u64> run(const Device& device, const Program& program, i64 output_words) {
  const Executable executable = device.load(program);
  const Tensor input = device.upload(samples());
  const Tensor output = device.allocate(DType::u64, {output_words});
  device.fill_bytes(output, 0);
  if (device.is_simulator()) {
    executable(input, output, limit);
    return device.download<u64>(output);
  }
  // A fault fails every later call too, so programs run one at a time, and it marks its own.
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  device.synchronize();
  try {
    executable(input, output, limit);
    return device.download<u64>(output);
  } catch (const DeviceFault& fault) {
    throw Error(detail::concat("it faulted first: ", fault.what()));
  }
}

std::string gather_complaints(std::size_t count,
                              const std::function<std::vector<std::string>(std::size_t)>& job) {
  constexpr std::size_t most = 10;
  std::set<std::string> complaints;
  std::mutex mutex;
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < count; i = next++) {
      std::vector<std::string> found;
      try {
        found = job(i);
      } catch (const std::exception& error) {
        found = {error.what()};
      }
      const std::scoped_lock lock(mutex);
      complaints.insert(found.begin(), found.end());
      if (complaints.size() >= most) {
        next = count;
      }
    }
  };
  std::vector<std::jthread> workers(std::max(std::thread::hardware_concurrency(), 1U));
  std::ranges::generate(workers, [&] { return std::jthread(work); });
  workers.clear();
  return detail::join(complaints, "\n");
}

}  // namespace cubist::fuzz
