#include <CLI/CLI.hpp>
#include <array>
#include <csignal>
#include <exception>
#include <iostream>
#include <memory>
#include <new>
#include <string>
#include <vector>

import cubist.cli;

namespace cubist::cli {
namespace {

CLI::Option* declare(CLI::App& app, const Option& option) {
  const auto set = [option](const std::string& text) {
    try {
      option.set(text);
    } catch (const InputError& error) {
      throw InputError(option.name + ": " + error.what());
    }
  };
  if (option.value.empty()) {
    return app.add_flag_callback(option.name, [set] { set(""); }, option.help);
  }
  return app.add_option_function<std::string>(option.name, set, option.help)
      ->type_name(option.value);
}

void declare(CLI::App& app, Command& command, Operation& operation, Source& source) {
  CLI::Option* inputs = app.add_option("--inputs", source.files,
                                       "Safetensors or .npy files, an index of shards, or a folder")
                            ->type_name("[NAME=]FILE");
  declare(app, element_type("--out-dtype", "The result's type (default: the inputs')",
                            source.out_dtype));
  for (const Options& options : {operation.options(), command.options()}) {
    for (const Option& option : options) {
      declare(app, option);
    }
  }
  Options generated = operation.shape_options();
  generated.push_back(element_type("--dtype", "The inputs' type (default: bf16)", source.dtype));
  for (const Option& option : generated) {
    declare(app, option)->excludes(inputs)->group("Generated inputs, in place of --inputs");
  }
}

/// The choice whose subcommand was given. CLI11's own complaint would not list the choices.
const auto& chosen(const CLI::App& app, const std::string& kind, const auto& choices) {
  for (const auto& choice : choices) {
    if (app.got_subcommand(choice->name())) {
      return *choice;
    }
  }
  std::vector<std::string> names;
  for (const CLI::App* subcommand : app.get_subcommands({})) {
    names.push_back(subcommand->get_name());
  }
  const std::vector<std::string> words = app.remaining();
  throw InputError(detail::concat("expected ", kind, " (", detail::join(names), ")",
                                  words.empty() ? "" : ", not '" + words.front() + "'",
                                  "; see --help"));
}

ExitStatus parse_and_execute(int argc, char** argv) {
  const std::array commands{run_command(), emit_command(), inspect_command(), tune_command()};
  const std::array operations{
      matmul_operation(),           attention_operation(),           conv2d_operation(),
      rowwise_operation("softmax"), rowwise_operation("layer_norm"), rowwise_operation("rms_norm"),
      rowwise_operation("sum")};
  Source source;

  CLI::App app("Runs, prints, inspects and tunes Cubist's library kernels.", "cubist");
  app.set_version_flag("--version", "cubist " CUBIST_VERSION);
  app.footer("Exit status: 0 done, 1 a wrong result or a verdict that is not clean, 2 bad input.");
  app.require_subcommand(0, 1);
  for (const auto& command : commands) {
    CLI::App& branch = *app.add_subcommand(command->name(), command->summary());
    for (const auto& operation : operations) {
      CLI::App& leaf = *branch.add_subcommand(operation->name(), operation->summary());
      leaf.ignore_case();
      if (std::string joined = operation->name(); std::erase(joined, '_') != 0) {
        leaf.alias(joined);
      }
      declare(leaf, *command, *operation, source);
    }
  }
  std::vector<std::string> sizes;
  CLI::App& size_class = *app.add_subcommand("size-class", "Print a size class's key, in decimal");
  size_class.add_option("problem", sizes, size_class_forms);

  std::string stray;
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    app.exit(help);
    return ExitStatus::done;
  } catch (const CLI::ExtrasError& error) {
    stray = error.what();
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what());
  }
  if (size_class.parsed()) {
    return stray.empty() ? print_size_class(sizes) : throw InputError(stray + "; see --help");
  }
  const Command& command = chosen(app, "a command", commands);
  const Operation& operation =
      chosen(*app.get_subcommand(command.name()), "an operation", operations);
  if (!stray.empty()) {
    throw InputError(stray + "; see --help");
  }
  return command.execute(operation, source);
}

ExitStatus report(ExitStatus status, const char* message) {
  std::cerr << "cubist: " << message << '\n';
  return status;
}

ExitStatus guarded_main(int argc, char** argv) {
  try {
    const ExitStatus status = parse_and_execute(argc, argv);
    return std::cout.flush() ? status : report(ExitStatus::bad_input, "cannot write to stdout");
  } catch (const InputError& error) {
    return report(ExitStatus::bad_input, error.what());
  } catch (const DeviceError& error) {
    return report(ExitStatus::bad_input, error.what());
  } catch (const CompileError& error) {
    return report(ExitStatus::bad_input, error.what());
  } catch (const std::bad_alloc&) {
    return report(ExitStatus::bad_input, "out of memory");
  } catch (const std::exception& error) {
    return report(ExitStatus::wrong, error.what());
  }
}

}  // namespace
}  // namespace cubist::cli

int main(int argc, char** argv) {
  // Past a limit on file sizes, a write then fails and its draft is removed.
  std::signal(SIGXFSZ, SIG_IGN);
  return static_cast<int>(cubist::cli::guarded_main(argc, argv));
}
