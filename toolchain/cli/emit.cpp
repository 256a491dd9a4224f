module;
#include <functional>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <vector>

module cubist.command;

import cubist.cuda;
import cubist.ir;
import cubist.runtime;
import :commands;
import :inputs;
import :option;
import :selection;
import :source;

namespace cubist::cli {
namespace {

class Emit final : public Command {
 public:
  [[nodiscard]] std::string name() const override { return "emit"; }
  [[nodiscard]] std::string summary() const override { return "Print a specialised kernel"; }

  Options options() override {
    return selection_.options_after(
        {choice("--as", "The form to print (default: cuda)", {"ir", "cuda", "ptx"}, form_),
         architecture("The GPU to specialise for (default: sm_90a)", target_),
         wait_timeout(wait_timeout_ms_)});
  }

  [[nodiscard]] ExitStatus execute(const Source& source) const override {
    if (form_ == "ir" && wait_timeout_ms_ != 0) {
      throw InputError("--wait-timeout changes the CUDA and the PTX, not --as ir");
    }
    const op::Pick pick = selection_.pick(Inputs(source).call(), target_.value_or(sm_90a));
    const std::string text = text_of(pick.expand());
    std::cout << "// config: " << selection_.describe(pick) << '\n' << text;
    return ExitStatus::done;
  }

 private:
  [[nodiscard]] std::string text_of(const Program& program) const {
    if (form_ == "ir") {
      return ir::print(program);
    }
    if (form_ == "cuda") {
      return cuda::emit_cuda(program, {.wait_timeout_ms = wait_timeout_ms_}).text;
    }
    return compile_to_cubin(program, {.wait_timeout_ms = wait_timeout_ms_, .ptx = true}).ptx;
  }

  std::string form_ = "cuda";
  std::optional<Target> target_;
  int wait_timeout_ms_ = 0;
  Selection selection_;
};

}  // namespace

std::unique_ptr<Command> emit_command() {
  return std::make_unique<Emit>();
}

}  // namespace cubist::cli
