// The frame that every fuzzed kernel shares: samples go in, and each thread fills a row of words.
module;
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

export module cubist.fuzz:harness;

import cubist.runtime;
import cubist.test.recorder;

export namespace cubist::fuzz {

/// The value of the scalar argument, of which kernels know only that it is from 0 to `max_limit`.
constexpr int limit = 11;
constexpr int max_limit = 40;

/// Records programs that take `samples()`, an output and `limit`.
class Harness : public ir::Recorder {
 public:
  Harness();

  /// Starts a kernel, which gets the next `words` words of the output for each of its threads.
  void begin(const std::string& name, int block_size, int blocks, int words);

  [[nodiscard]] i64 output_words() const { return output_words_; }

  /// The thread's position in the grid.
  ir::ValueId global_thread();
  ir::ValueId limit_parameter();

  ir::ValueId sample_address(DType type, ir::ValueId position);
  ir::ValueId load_sample(DType type, ir::ValueId position);

  ir::ValueId load_word(ir::ValueId word);
  void store_word(ir::ValueId word, ir::ValueId bits);

  /// A value's bits as a u64.
  ir::ValueId bits_of(ir::ValueId x);

 private:
  ir::ValueId word_address(int argument, i64 first, ir::ValueId position);
  ir::ValueId output_address(ir::ValueId word);

  ir::ExpressionId limit_{};
  std::vector<ir::ValueId> addresses_;
  i64 output_words_ = 0;
  i64 first_word_ = 0;
  int words_ = 0;
};

/// The output, which starts as zeros.
std::vector<u64> run(const Device& device, const Program& program, i64 output_words);

/// Runs `job` for each number below `count` on all cores, and gathers the first ten different
/// complaints. An exception is one too.
std::string gather_complaints(std::size_t count,
                              const std::function<std::vector<std::string>(std::size_t)>& job);

}  // namespace cubist::fuzz
