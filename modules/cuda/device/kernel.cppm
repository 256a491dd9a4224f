// One kernel as a CUDA function: its variables, its control flow, and a case for every opcode.
module;
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.cuda:kernel;

import cubist.ir;
import :arithmetic;
import :atomics;
import :body;
import :code;
import :copies;
import :guards;
import :in_flight;
import :integers;
import :memory;
import :pins;
import :prelude;
import :tables;
import :tensor_cores;
import :text;
import :threads;
import :usage;
import :user_text;
import :variables;

namespace cubist::cuda {

using ir::Opcode;
using ir::Operation;

class KernelPrinter {
 public:
  KernelPrinter(const ir::Program& program, std::size_t kernel, Prelude& prelude, Names& names,
                FaultSites& sites, bool line_directives)
      : kernel_(program.kernels.at(kernel)),
        maps_(program.plan.launches.at(kernel).tensor_maps),
        prelude_(prelude),
        names_(names),
        usage_(kernel_),
        in_flight_(kernel_),
        pins_(kernel_),
        body_(kernel_, program.locations, usage_, names, line_directives),
        tables_(kernel_, kernel),
        variables_(kernel_, usage_, names, body_),
        guards_(program, kernel_, usage_, prelude, names, body_, sites) {}

  [[nodiscard]] int shared_bytes() const { return guards_.shared_bytes(); }

  std::string print(std::string_view entry_point) {
    const std::string start = body_.directive();
    std::vector<std::string> parameters = declare_parameters();
    guards_.start(parameters);
    if (usage_.contains(Opcode::shared_address)) {
      shared_ = identifier(names_.claim("shared"), DType::u32);
      body_.line(concat("const u32 ", shared_.text, " = ", shared_base(prelude_).text, ';'));
    }
    print(kernel_.body);
    guards_.leave();
    const bool is_open = kernel_.seeks_occupancy && !usage_.contains(Opcode::wgmma) &&
                         !usage_.contains(Opcode::mma_sync) && kernel_.roles.empty();
    return concat("extern \"C\" __global__ __launch_bounds__(", kernel_.block_size,
                  is_open ? "" : concat(", ", kernel_.blocks_per_sm), ")\n", start,
                  wrapped(concat("void ", entry_point, '(', join(parameters), ") {"), 0), '\n',
                  body_.text(), body_.directive(), "}\n");
  }

 private:
  std::vector<std::string> declare_parameters() {
    std::vector<std::string> parameters;
    for (const ir::TensorMapRecipe& map : maps_) {
      prelude_.define("TensorMap", "struct alignas(64) TensorMap { u64 opaque[16]; };");
      map_names_.push_back(names_.claim(map.name + " map"));
      parameters.push_back("const __grid_constant__ TensorMap " + map_names_.back());
    }
    for (const ir::ValueId parameter : kernel_.parameters) {
      parameters.push_back(
          concat(storage_of(kernel_[parameter].type), ' ', body_.name(parameter, "p")));
    }
    return parameters;
  }

  void print(const ir::Region& region) {
    bool overlaps = false;  // a wait has left products in flight, and none has started since
    for (std::size_t i = 0; i < region.size(); ++i) {
      body_.locate(region[i].location);
      if (region[i].opcode == Opcode::wgmma_wait) {
        // ptxas would move this wait above the work that was written to run under those products.
        if (std::exchange(overlaps, region[i].get<ir::GroupWait>().pending > 0)) {
          body_.statement(scheduling_fence(prelude_));
        }
      }
      overlaps = overlaps && region[i].opcode != Opcode::wgmma_commit;
      if (region[i].opcode == Opcode::declare) {
        i += variables_.declare(region[i].get<ir::VariableId>(), std::span(region).subspan(i + 1));
      } else {
        print(region[i]);
      }
    }
  }

  std::vector<Code> operands_of(const Operation& operation) const {
    std::vector<Code> operands;
    operands.reserve(operation.operands.size());
    for (const ir::ValueId operand : operation.operands) {
      operands.push_back(body_[operand]);
    }
    return operands;
  }

  std::vector<DType> result_types(const Operation& operation) const {
    std::vector<DType> types;
    types.reserve(operation.results.size());
    for (const ir::ValueId result : operation.results) {
      types.push_back(kernel_[result].type);
    }
    return types;
  }

  void print_arithmetic(const Operation& operation) {
    const ir::ValueId result = operation.results[0];
    const ir::ValueId first = operation.operands[0];
    const DType type = kernel_[result].type;
    // A call that C++ evaluates lazily would cost a branch.
    const bool is_lazy = operation.opcode == Opcode::select ||
                         (type == DType::boolean && (operation.opcode == Opcode::bit_and ||
                                                     operation.opcode == Opcode::bit_or));
    for (std::size_t i = 1; is_lazy && i < operation.operands.size(); ++i) {
      if (body_[operation.operands[i]].calls) {
        body_.settled(operation.operands[i]);
      }
    }
    const Code code = arithmetic(prelude_, operation, type, operands_of(operation));
    if (!body_.is_pending(first) && code.text == body_[first].text) {
      body_.bind(result, code);
    } else {
      body_.define(result, code);
    }
  }

  void print_write(ir::VariableId variable, const Code& element, const Code& value) {
    const Code written = in_flight_.needs_own_registers(variable)
                             ? copy_register(prelude_, value, ++register_copies_)
                             : value;
    body_.line(concat(element.text, " = ", written.text, ';'));
  }

  void print_branch(const Operation& operation) {
    const Code condition = body_[operation.operands[0]];
    const bool only_else = operation.regions[0].empty();
    body_.open(concat("if (", only_else ? unary("!", condition).text : condition.text, ')'));
    print(operation.regions[only_else ? 1 : 0]);
    if (!only_else && !operation.regions[1].empty()) {
      body_.open_else();
      print(operation.regions[1]);
    }
    body_.close();
  }

  void print_for_loop(const Operation& operation) {
    const Code start = body_[operation.operands[0]];
    const Code stop = body_.settled(operation.operands[1]);
    const Code step = body_.settled(operation.operands[2]);
    const Code counter = identifier(body_.name(operation.results[0], "i"), start.type);
    const bool is_natural = is_natural_constant(start) && is_natural_constant(stop);
    const Code test = is_natural ? binary(counter, "<", Precedence::comparison, stop)
                                 : compared(prelude_, counter, "<", stop);
    if (const int factor = operation.get<ir::Unroll>().factor; factor > 0) {
      body_.plain_line(concat("#pragma unroll ", factor));
    }
    body_.open(concat("for (", storage_of(start.type), ' ', counter.text, " = ", start.text, "; ",
                      test.text, "; ", advanced(prelude_, counter, stop, step), ')'));
    print(operation.regions[0]);
    body_.close();
  }

  void print_loop(const Operation& operation) {
    body_.plain_line("#pragma unroll 1");
    body_.open(guards_.loop_head());
    print(operation.regions[0]);
    body_.close();
  }

  void print_inline_ptx(const Operation& operation) {
    std::vector<Code> outputs;
    for (const ir::ValueId result : operation.results) {
      body_.line(concat(storage_of(kernel_[result].type), ' ', body_.name(result), ';'));
      outputs.push_back(body_[result]);
    }
    body_.line(inline_ptx(operation.get<ir::InlinePtx>(), outputs, operands_of(operation)));
  }

  void print_atomic(const Operation& operation, const std::vector<Code>& operands) {
    const bool is_used = !operation.results.empty() && usage_.is_used(operation.results.front());
    body_.define_all(operation.results,
                     atomic(prelude_, operation.get<ir::Atomic>(), operands, is_used));
  }

  void print_shared_address(const Operation& operation) {
    const ir::SharedBuffer& buffer = kernel_[operation.get<ir::SharedBufferId>()];
    const std::string name = body_.name(operation.results[0], "buffer", buffer.name);
    body_.line(concat("const u32 ", name, " = ", shared_.text, " + ", buffer.offset, ';'));
  }

  /// PTX wants non-coherent data unchanged since the kernel began, so ptxas may load it before a
  /// wait for the kernel that writes it.
  ir::MemoryAccess load_access(const Operation& operation) const {
    ir::MemoryAccess access = operation.get<ir::MemoryAccess>();
    access.read_only = access.read_only && !usage_.contains(Opcode::dependency_wait);
    return access;
  }

  TensorAccess tensor_access(const Operation& operation) const {
    const auto& copy = operation.get<ir::TensorCopy>();
    const ir::TensorMapRecipe& map = maps_.at(copy.map);
    return {.copy = copy,
            .map = identifier(map_names_.at(copy.map), DType::u64),
            .rank = map.extents.size(),
            .im2col = map.im2col.has_value()};
  }

  Code wgmma_call(const ir::Wgmma& mma, std::vector<Code> arguments) {
    if (mma.a_registers) {
      arguments.insert(arguments.begin(), variables_.pointer(*mma.a_registers));
    }
    arguments.insert(arguments.begin(), variables_.pointer(mma.accumulator));
    return wgmma(prelude_, mma, arguments);
  }

  void renew_operands(const Operation& wait) {
    for (const ir::VariableId operand : in_flight_.renewed_after(wait)) {
      for (int i = 0; i < kernel_[operand].length; ++i) {
        const Code word = variables_.element(operand, {.text = concat(i)});
        const Code copy = copy_register(prelude_, word, ++register_copies_);
        body_.line(concat(word.text, " = ", copy.text, ';'));
      }
    }
  }

  void pin_arrays(const Operation& fence_or_wait) {
    for (const ir::VariableId array : pins_.at(fence_or_wait)) {
      body_.statement(pin(prelude_, variables_.pointer({.variable = array})));
    }
  }

  void print(const Operation& operation) {
    const std::vector<Code> in = operands_of(operation);
    const auto value = [&](const Code& code, std::string_view hint = "") {
      body_.define(operation.results[0], code, hint);
    };
    const auto place = [&](const Code& code) { body_.define_all(operation.results, code); };
    const auto plain = [&](const char* ptx) {
      place(prelude_({.name = std::string(ir::info(operation.opcode).name), .ptx = ptx}));
    };
    const auto text = [&] { return operation.get<ir::Text>().text; };
    const auto element = [&] { return variables_.element(operation.get<ir::VariableId>(), in[0]); };
    const auto access = [&] { return operation.get<ir::MemoryAccess>(); };

    switch (operation.opcode) {
      case Opcode::add:
      case Opcode::subtract:
      case Opcode::multiply:
      case Opcode::divide:
      case Opcode::remainder:
      case Opcode::min:
      case Opcode::max:
      case Opcode::negate:
      case Opcode::abs:
      case Opcode::fma:
      case Opcode::multiply_high:
      case Opcode::add_saturate:
      case Opcode::subtract_saturate:
      case Opcode::bit_and:
      case Opcode::bit_or:
      case Opcode::bit_xor:
      case Opcode::bit_not:
      case Opcode::shift_left:
      case Opcode::shift_right:
      case Opcode::popcount:
      case Opcode::leading_zeros:
      case Opcode::bit_reverse:
      case Opcode::byte_permute:
      case Opcode::equal:
      case Opcode::not_equal:
      case Opcode::less:
      case Opcode::less_equal:
      case Opcode::select:
      case Opcode::convert:
      case Opcode::bit_cast:
      case Opcode::pack:
      case Opcode::low_half:
      case Opcode::high_half:
      case Opcode::math:
        return print_arithmetic(operation);

      case Opcode::thread_index:
        return value(thread_index(prelude_), "thread");
      case Opcode::block_index:
        return value(block_index(prelude_), "block");
      case Opcode::block_size:
        return value(literal(DType::i32, kernel_.block_size));
      case Opcode::block_count:
        return value(position(prelude_, "block_count", "gridDim", "nctaid"), "blocks");
      case Opcode::cluster_rank:
        return value(cluster_rank(prelude_), "rank");

      case Opcode::checked_index: {
        const Code index = body_.settled(operation.operands[0]);
        guards_.check_index(index, in[1], text());
        return body_.bind(operation.results[0], index);
      }

      case Opcode::declare:
        throw InternalError("a declaration is printed by its region");
      case Opcode::read_variable:
        return value(element());
      case Opcode::write_variable:
        return print_write(operation.get<ir::VariableId>(), element(), in[1]);
      case Opcode::read_table:
        return value(tables_.read(prelude_, operation.get<ir::TableId>(), in[0]));

      case Opcode::branch:
        return print_branch(operation);
      case Opcode::for_loop:
        return print_for_loop(operation);
      case Opcode::loop:
        return print_loop(operation);
      case Opcode::break_loop:
        return body_.line("break;");
      case Opcode::continue_loop:
        return body_.line("continue;");
      case Opcode::exit:
        guards_.leave();
        return body_.line("return;");

      case Opcode::shared_address:
        return print_shared_address(operation);
      case Opcode::peer_address:
        return value(peer_address(prelude_, in[0], in[1]));
      case Opcode::load:
        return place(load(prelude_, load_access(operation), in[0], result_types(operation)));
      case Opcode::store:
        return place(store(prelude_, access(), in));
      case Opcode::atomic:
        return print_atomic(operation, in);
      case Opcode::fence:
        return place(fence(prelude_, access()));
      case Opcode::proxy_fence:
        return place(proxy_fence(prelude_, access().space));

      case Opcode::shuffle:
        return place(shuffle(prelude_, operation.get<ir::ShuffleMode>(), in));
      case Opcode::ballot:
        return place(ballot(prelude_, in[0]));
      case Opcode::elect:
        return value(elect(prelude_), "elected");
      case Opcode::warp_sync:
        return place(warp_sync(prelude_));

      case Opcode::barrier_sync:
      case Opcode::barrier_arrive:
        return guards_.meet_at_barrier(operation.opcode == Opcode::barrier_sync, in);
      case Opcode::cluster_arrive:
        return guards_.arrive_at_cluster(access().order);
      case Opcode::cluster_wait:
        return guards_.wait_for_cluster();

      case Opcode::mbarrier_init:
        return place(prelude_({.name = "mbarrier_init",
                               .ptx = "mbarrier.init.shared.b64 [$barrier], $arrivals;",
                               .inputs = {{"barrier", in[0]}, {"arrivals", in[1]}}}));
      case Opcode::mbarrier_init_fence:
        return plain("fence.mbarrier_init.release.cluster;");
      case Opcode::mbarrier_invalidate:
        return place(prelude_({.name = "mbarrier_invalidate",
                               .ptx = "mbarrier.inval.shared.b64 [$barrier];",
                               .inputs = {{"barrier", in[0]}}}));
      case Opcode::mbarrier_arrive:
      case Opcode::mbarrier_arrive_expect:
        return place(mbarrier_arrive(prelude_, access(), in, result_types(operation)));
      case Opcode::mbarrier_expect:
        return place(mbarrier_expect(prelude_, access(), in));
      case Opcode::mbarrier_wait:
      case Opcode::mbarrier_wait_token:
        return guards_.wait_for_mbarrier(access(), operation.operands[0], operation.operands[1]);

      case Opcode::copy_async:
        return place(copy_async(prelude_, operation.get<ir::AsyncCopy>().bytes, in));
      case Opcode::copy_async_commit:
        return plain("cp.async.commit_group;");
      case Opcode::copy_async_wait:
        return place(prelude_({.name = "copy_async_wait",
                               .ptx = "cp.async.wait_group $N;",
                               .immediate = operation.get<ir::GroupWait>().pending}));
      case Opcode::copy_async_arrive:
        return place(prelude_({.name = "copy_async_arrive",
                               .ptx = "cp.async.mbarrier.arrive.noinc.shared.b64 [$barrier];",
                               .inputs = {{"barrier", in[0]}}}));

      case Opcode::bulk_load:
        return place(bulk_load(prelude_, in));
      case Opcode::bulk_store:
        return place(bulk_store(prelude_, in));
      case Opcode::tma_load:
        return place(tma_load(prelude_, tensor_access(operation), in));
      case Opcode::tma_store:
        return place(tma_store(prelude_, tensor_access(operation), in));
      case Opcode::tma_prefetch:
        return place(tma_prefetch(prelude_, tensor_access(operation), in));
      case Opcode::tensor_map_prefetch:
        return place(prelude_({.name = "tensor_map_prefetch",
                               .ptx = "prefetch.tensormap [$map];",
                               .inputs = {{"map", tensor_access(operation).map}}}));
      case Opcode::bulk_commit:
        return plain("cp.async.bulk.commit_group;");
      case Opcode::bulk_wait:
        return place(bulk_wait(prelude_, operation.get<ir::GroupWait>()));

      case Opcode::load_matrix:
        return place(
            load_matrix(prelude_, operation.get<ir::MatrixMove>(), in[0], result_types(operation)));
      case Opcode::store_matrix:
        return place(store_matrix(prelude_, operation.get<ir::MatrixMove>(), in));
      case Opcode::mma_sync:
        return place(mma_sync(prelude_, operation.get<ir::MmaTypes>(), in));
      case Opcode::wgmma:
        return place(wgmma_call(operation.get<ir::Wgmma>(), in));
      case Opcode::wgmma_fence:
        pin_arrays(operation);
        return place(collective(prelude_, "wgmma_fence", "wgmma.fence.sync.aligned;"));
      case Opcode::wgmma_commit:
        return place(collective(prelude_, "wgmma_commit", "wgmma.commit_group.sync.aligned;"));
      case Opcode::wgmma_wait:
        place(wgmma_wait(prelude_, operation.get<ir::GroupWait>().pending));
        pin_arrays(operation);
        return renew_operands(operation);

      case Opcode::set_registers:
        return guards_.change_budget(operation.get<ir::RegisterBudget>());
      case Opcode::dependency_wait:
        return plain("griddepcontrol.wait;");
      case Opcode::launch_dependents:
        return plain("griddepcontrol.launch_dependents;");

      case Opcode::print:
        return place(print_call(prelude_, text(), in));
      case Opcode::assertion:
        return guards_.check(in[0], "an assertion failed: " + text());
      case Opcode::promise:
        return;
      case Opcode::inline_ptx:
        return print_inline_ptx(operation);
    }
  }

  const ir::Kernel& kernel_;
  const std::vector<ir::TensorMapRecipe>& maps_;
  Prelude& prelude_;
  Names& names_;
  Usage usage_;
  InFlight in_flight_;
  Pins pins_;
  Body body_;
  Tables tables_;
  Variables variables_;
  Guards guards_;
  Code shared_;
  int register_copies_ = 0;
  std::vector<std::string> map_names_;
};

}  // namespace cubist::cuda
