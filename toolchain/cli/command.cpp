module;
#include <CLI/CLI.hpp>
#include <array>
#include <csignal>
#include <exception>
#include <filesystem>
#include <functional>
#include <iostream>
#include <memory>
#include <new>
#include <set>
#include <string>
#include <vector>

module cubist.command;

import :commands;
import :option;
import :source;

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

void declare(CLI::App& app, Command& command, Source& source) {
  CLI::Option* inputs = app.add_option("--inputs", source.files,
                                       "Safetensors or .npy files, an index of shards, or a folder")
                            ->type_name("[NAME=]FILE");
  for (const Options& options : {source.options(), command.options()}) {
    for (const Option& option : options) {
      declare(app, option);
    }
  }
  for (const Option& option : source.generation_options()) {
    declare(app, option)->excludes(inputs)->group("Generated inputs, in place of --inputs");
  }
  if (!source.optional_outputs().empty()) {
    app.add_option("--with", source.wanted, "Optional outputs to compute too")
        ->delimiter(',')
        ->check(CLI::IsMember(source.optional_outputs()))
        ->type_name("NAME");
  }
  app.footer(source.describe_operands());
}

/// Those of every command, so that an operation's options are spelled the same in each.
std::set<std::string> option_names(const auto& commands) {
  std::set<std::string> names{"--help", "--inputs", "--with"};
  for (const auto& command : commands) {
    for (const Option& option : command->options()) {
      names.insert(option.name);
    }
  }
  return names;
}

std::string overview(const std::vector<const op::Operation*>& operations) {
  std::string text = "OPERATIONS:\n";
  for (const op::Operation* operation : operations) {
    text += detail::concat(operation->name, ": ", operation->summary, '\n');
  }
  return text + "\nExit status: 0 done, 1 a wrong result or an unclean verdict, 2 bad input.";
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

ExitStatus parse_and_execute(const std::string& program, int argc, char** argv,
                             const std::vector<const op::Operation*>& operations,
                             const std::vector<OtherCommand>& others) {
  const std::array commands{run_command(), emit_command(), inspect_command(), tune_command()};
  std::vector<std::unique_ptr<Source>> sources;
  sources.reserve(operations.size());
  for (const op::Operation* operation : operations) {
    sources.push_back(std::make_unique<Source>(*operation, option_names(commands)));
  }

  CLI::App app("Runs, prints, inspects and tunes GPU operations.", program);
  app.set_version_flag("--version", "cubist " CUBIST_VERSION);
  app.require_subcommand(0, 1);
  for (const auto& command : commands) {
    CLI::App& branch = *app.add_subcommand(command->name(), command->summary());
    for (const auto& source : sources) {
      CLI::App& leaf = *branch.add_subcommand(source->name(), source->operation().summary);
      leaf.ignore_case();
      if (std::string joined = source->name(); std::erase(joined, '_') != 0) {
        leaf.alias(joined);
      }
      declare(leaf, *command, *source);
    }
  }
  std::vector<std::string> sizes;
  CLI::App& size_class = *app.add_subcommand("size-class", "Print a size class's key, in decimal");
  size_class.add_option("problem", sizes, size_class_forms);
  for (const auto& [name, summary] : others) {
    if (CLI::App* known = app.get_subcommand_no_throw(name)) {
      known->description(known->get_description() + "; " + summary);
    } else {
      app.add_subcommand(name, summary);
    }
  }
  app.footer(overview(operations));  // last, since a subcommand inherits it when it is added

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
  const Source& source = chosen(*app.get_subcommand(command.name()), "an operation", sources);
  if (!stray.empty()) {
    throw InputError(stray + "; see --help");
  }
  return command.execute(source);
}

ExitStatus guarded_main(int argc, char** argv, const std::vector<const op::Operation*>& operations,
                        const std::vector<OtherCommand>& others) {
  const std::string program = std::filesystem::path(argv[0]).filename().string();
  const auto report = [&](ExitStatus status, const char* message) {
    std::cerr << program << ": " << message << '\n';
    return status;
  };
  try {
    const ExitStatus status = parse_and_execute(program, argc, argv, operations, others);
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

int operation_command(int argc, char** argv, const std::vector<const op::Operation*>& operations,
                      const std::vector<OtherCommand>& others) {
  // Past a limit on file sizes, a write then fails and its draft is removed.
  std::signal(SIGXFSZ, SIG_IGN);
  return static_cast<int>(guarded_main(argc, argv, operations, others));
}

}  // namespace cubist::cli

int cubist::op::command(int argc, char** argv, const std::vector<const Operation*>& operations) {
  return cli::operation_command(argc, argv, operations, {});
}
