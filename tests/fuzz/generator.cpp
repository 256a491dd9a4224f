// Random statements.
module;
#include <array>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

module cubist.fuzz;

import :values;

namespace cubist::fuzz {
namespace {

using ir::Opcode;
using ir::ValueId;
using ir::VariableId;

constexpr int output_words = 8;
constexpr int trace_records = 512;
constexpr int shared_slots = 4;  ///< for each thread
constexpr int max_depth = 3;

class Generator {
 public:
  Generator(Harness& harness, u64 seed) : r_(harness), values_(harness, seed), seed_(seed) {}

  void run(bool traced) {
    traced_ = traced;
    block_size_ = values_.one_of(std::array{32, 64, 64, 96, 40});
    may_exit_ = block_size_ % warp_size != 0 || values_.chance(30);
    r_.begin(detail::concat("seed_", seed_), block_size_, 1 + values_.below(2),
             traced ? trace_records * record_words : output_words);
    if (traced) {
      start_trace();
    }
    values_.visible = {r_.limit_parameter(), r_.value(Opcode::block_index, DType::i32),
                       r_.global_thread(), r_.thread()};
    make_shared();
    declare();
    statements(30 + values_.below(30));
    for (const VariableId variable : variables_) {
      observe(read(variable));
    }
  }

 private:
  void start_trace() {
    const VariableId cursor = r_.declare(DType::i32);
    r_.write(cursor, r_.number(0), r_.number(0));
    values_.on_operation = [this, cursor](const Form& form, const std::vector<ValueId>& operands,
                                          ValueId result) {
      const auto position = &form - exact_forms()[ir::index(form.opcode)].data();
      std::vector<ValueId> record{r_.bits(DType::u64, ir::index(form.opcode)),
                                  r_.number(position, DType::u64)};
      for (const ValueId operand : operands) {
        record.push_back(r_.bits_of(operand));
      }
      record.resize(record_words - 1, r_.bits(DType::u64, 0));
      record.push_back(r_.bits_of(result));
      ValueId word = r_.read(cursor, r_.number(0));
      for (const ValueId bits : record) {
        r_.store_word(word, bits);
        word = r_.binary(Opcode::add, word, 1);
      }
      r_.write(cursor, r_.number(0),
               r_.binary(Opcode::min, word, (trace_records - 1) * record_words));
    };
  }

  /// Mixes a value into the output, so that every trip of a loop leaves a mark.
  void observe(ValueId x) {
    const ValueId word = r_.number(values_.below(output_words));
    if (!traced_) {
      const ValueId stirred = r_.binary(Opcode::multiply, r_.load_word(word), 0x1'0000'01B3);
      const ValueId bits = r_.bits_of(values_.without_nan(x));
      r_.store_word(word, r_.binary(Opcode::add, stirred, r_.binary(Opcode::add, bits, 1)));
    }
  }

  void offer(ValueId x) {
    values_.visible.push_back(x);
    maybe_observe(x);
  }

  void maybe_observe(ValueId x) {
    if (values_.chance(30)) {
      observe(x);
    }
  }

  void statements(int count) {
    for (int i = 0; i < count; ++i) {
      const int roll = values_.below(100);
      if (roll < 38) {
        maybe_observe(values_.arithmetic());
      } else if (roll < 62) {
        maybe_observe(values_.index_arithmetic());
      } else if (roll < 86 || depth_ == max_depth) {
        access_state();
      } else {
        control_flow();
      }
    }
    observe(values_.visible.back());
  }

  void access_state() {
    switch (values_.below(12)) {
      case 0:
        declare();
        break;
      case 1:
      case 2:
      case 3:
        offer(read(values_.one_of(variables_)));
        break;
      case 4:
      case 5:
      case 6:
        write(values_.one_of(variables_));
        break;
      case 7:
        read_table();
        break;
      case 8:
        load_vector();
        break;
      case 9:
        store_shared(values_.index_below(shared_slots));
        break;
      case 10:
        load_shared(r_.thread());
        break;
      default:
        exchange();
    }
  }

  void control_flow() {
    switch (values_.below(10)) {
      case 0:
      case 1:
        counted_loop();
        break;
      case 2:
        open_loop();
        break;
      case 3:
        guarded_load();
        break;
      case 4:
      case 5:
        r_.branch(values_.condition(), [&] { leave(); });
        break;
      default:
        branch();
    }
  }

  /// Runs `first`, then a few statements, and forgets what they made.
  void scope(const std::function<void()>& first = [] {}) {
    const std::size_t values = values_.visible.size();
    const std::size_t variables = variables_.size();
    ++depth_;
    first();
    statements(1 + values_.below(6));
    --depth_;
    values_.visible.resize(values);
    variables_.resize(variables);
  }

  void branch() {
    const auto arm = [&] {
      scope();
      if (values_.chance(10)) {
        leave();
      }
    };
    r_.branch(values_.condition(), arm, [&] {
      if (values_.chance(50)) {
        arm();
      }
    });
  }

  void leave() {
    if (loop_depth_ > 0 && values_.chance(90)) {
      r_.effect(values_.chance(50) ? Opcode::break_loop : Opcode::continue_loop);
    } else if (may_exit_ && values_.chance(30)) {
      r_.effect(Opcode::exit);
    }
  }

  /// At most eight trips, anywhere in the range of the counter's type.
  void counted_loop() {
    const DType type = values_.integer_type();
    const ValueId start =
        values_.chance(40) ? r_.number(values_.below(3), type) : values_.pick(type);
    ValueId stop = r_.binary(Opcode::add_saturate, start, values_.below(9));
    if (values_.chance(50)) {
      stop = r_.binary(Opcode::min, stop, values_.pick(type));
    }
    const ValueId step = values_.chance(75)
                             ? r_.number(values_.one_of(std::array{1, 1, 2, 3, 100}), type)
                             : r_.binary(Opcode::max, values_.pick(type), 1);
    const ir::Unroll unroll{values_.one_of(std::array{1, 1, 1, 0, 2})};
    ++loop_depth_;
    r_.for_loop(
        start, stop, step, [&](ValueId counter) { scope([&] { offer(counter); }); }, unroll);
    --loop_depth_;
  }

  void open_loop() {
    const VariableId trips = r_.declare(DType::i32);
    r_.write(trips, r_.number(0), values_.index_below(5));
    ++loop_depth_;
    r_.loop([&] {
      scope([&] {
        const ValueId left = r_.read(trips, r_.number(0));
        r_.branch(r_.binary(Opcode::less_equal, left, 0), [&] { r_.effect(Opcode::break_loop); });
        r_.write(trips, r_.number(0), r_.binary(Opcode::subtract, left, 1));
        offer(left);
      });
    });
    --loop_depth_;
  }

  void guarded_load() {
    const ValueId position = values_.pick(DType::i32);
    const ValueId extent = r_.limit_parameter();
    const ValueId inside = r_.value(Opcode::bit_and, DType::boolean,
                                    {r_.binary(Opcode::less_equal, r_.number(0), position),
                                     r_.binary(Opcode::less, position, extent)});
    const DType type = values_.type();
    r_.branch(inside,
              [&] { scope([&] { offer(r_.load_sample(type, r_.checked(position, extent))); }); });
  }

  void declare() {
    const DType type = values_.type();
    const int length = values_.chance(50) ? 1 : 2 + values_.below(4);
    const VariableId variable = variables_.emplace_back(r_.declare(type, length));
    for (int i = 0; i < length; ++i) {
      const ValueId initial = values_.pick(type);
      r_.write(variable, r_.number(i), initial);
    }
  }

  ValueId read(VariableId variable) {
    return r_.read(variable, values_.index_below(r_.kernel()[variable].length));
  }

  void write(VariableId variable) {
    const ValueId element = values_.index_below(r_.kernel()[variable].length);
    r_.write(variable, element, values_.pick(r_.kernel()[variable].type));
  }

  void read_table() {
    ir::Table table{.type = values_.type()};
    const int length = 1 + values_.below(6);
    for (int i = 0; i < length; ++i) {
      table.elements.push_back(sample(table.type, values_.below(edge_count)));
    }
    const auto id = static_cast<ir::TableId>(r_.kernel().tables.size());
    r_.kernel().tables.push_back(table);
    offer(r_.value(Opcode::read_table, table.type, {values_.index_below(length)}, id));
  }

  /// Reads the random words of the u64 samples as any type but bool.
  void load_vector() {
    const DType wanted = values_.type();
    const DType type = wanted == DType::boolean ? DType::u8 : wanted;
    const ValueId position = r_.binary(Opcode::multiply, values_.index_below(100), 2);
    std::vector<ValueId> elements(size_of(type) == 8 || values_.chance(50) ? 2 : 4);
    for (ValueId& element : elements) {
      element = r_.kernel().add_value(type);
    }
    r_.effect(Opcode::load, {r_.sample_address(DType::u64, position)},
              ir::MemoryAccess{.space = ir::Space::global})
        .results = elements;
    for (const ValueId element : elements) {
      offer(element);
    }
  }

  void make_shared() {
    shared_type_ = values_.type();
    r_.kernel().shared_buffers.push_back(
        {.name = "slots",
         .type = shared_type_,
         .bytes = block_size_ * shared_slots * size_of(shared_type_)});
    for (int slot = 0; slot < shared_slots; ++slot) {
      store_shared(r_.number(slot));
    }
  }

  ValueId shared_address(ValueId owner, ValueId slot) {
    const ValueId first = r_.binary(Opcode::multiply, owner, shared_slots);
    const ValueId element = r_.convert(DType::u32, r_.binary(Opcode::add, first, slot));
    const ValueId base = r_.value(Opcode::shared_address, DType::u32, {}, ir::SharedBufferId{});
    return r_.binary(Opcode::add, base,
                     r_.binary(Opcode::multiply, element, size_of(shared_type_)));
  }

  void store_shared(ValueId slot) {
    r_.effect(Opcode::store, {shared_address(r_.thread(), slot), values_.pick(shared_type_)},
              ir::MemoryAccess{});
  }

  void load_shared(ValueId owner) {
    const ValueId address = shared_address(owner, values_.index_below(shared_slots));
    offer(r_.value(Opcode::load, shared_type_, {address}, ir::MemoryAccess{}));
  }

  /// Threads talk only where all of them are sure to be.
  void exchange() {
    if (depth_ > 0 || may_exit_) {
      return;
    }
    if (values_.chance(50)) {
      r_.effect(Opcode::barrier_sync, {r_.number(0)});
      load_shared(values_.index_below(block_size_));
      r_.effect(Opcode::barrier_sync, {r_.number(0)});
    } else if (values_.chance(70)) {
      const auto mode = static_cast<ir::ShuffleMode>(values_.below(4));
      offer(r_.value(Opcode::shuffle, DType::i32,
                     {values_.pick(DType::i32), values_.index_below(warp_size)}, mode));
    } else {
      offer(r_.value(Opcode::ballot, DType::u32, {values_.condition()}));
    }
  }

  Harness& r_;
  RandomValues values_;
  u64 seed_;
  bool traced_ = false;
  bool may_exit_ = false;
  int block_size_ = 0;
  int depth_ = 0;
  int loop_depth_ = 0;
  DType shared_type_ = DType::i32;
  std::vector<VariableId> variables_;
};

}  // namespace

void add_random_kernel(Harness& harness, u64 seed, bool traced) {
  Generator(harness, seed).run(traced);
}

}  // namespace cubist::fuzz
