module;
#include <getopt.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "check_options.hpp"

module cubist.checker;

import cubist.command.spellings;

namespace cubist::checker {
namespace {

using Text = const std::string&;

constexpr i64 most_int = std::numeric_limits<int>::max();
constexpr i64 most_i64 = std::numeric_limits<i64>::max();

struct Option {
  const char* name;
  bool takes_value;
  std::function<void(Text)> set;
};

std::vector<std::string> split(Text text) {
  std::vector<std::string> words;
  for (std::size_t start = 0; start <= text.size(); start += words.back().size() + 1) {
    words.push_back(text.substr(start, text.find(',', start) - start));
  }
  return words;
}

void add_shape(Options& options, Text text) {
  const std::size_t equals = text.rfind('=');
  if (equals == std::string::npos) {
    return detail::add_shape(options.shapes, text);
  }
  options.given.extents[text.substr(0, equals)] =
      cli::parse_integers(text.substr(equals + 1), 0, most_i64);
}

void add_values(Options& options, Text text) {
  const std::size_t equals = text.rfind('=');
  if (equals == std::string::npos) {
    throw InputError(concat("expected NAME=VALUES, as in n=100 or ids=0:9, not '", text, "'"));
  }
  Values& values = options.given.values[text.substr(0, equals)];
  const std::string word = text.substr(equals + 1);
  if (word == "sorted" || word == "distinct") {
    values.order = word == "sorted" ? Values::Order::sorted : Values::Order::distinct;
  } else {
    const std::size_t colon = word.find(':');
    values.range = {word.substr(0, colon), word.substr(colon + 1)};
  }
}

void add_targets(Options& options, Text text) {
  for (Text word : split(text)) {
    if (const Target target = cli::parse_architecture(word);
        std::ranges::count(options.targets, target) == 0) {
      options.targets.push_back(target);
    }
  }
}

std::vector<Option> options_for(Options& options, bool& has_seeds) {
  SimulatorOptions& simulator = options.simulator;
  const auto only = [&](Text text) {
    const std::vector<std::string> names = split(text);
    options.only.insert(options.only.end(), names.begin(), names.end());
  };
  const auto seeds = [&](Text text) {
    options.seeds = static_cast<int>(cli::parse_integer(text, 1, most_int));
    has_seeds = true;
  };
  const auto seed = [&](Text text) {
    simulator.seed = cli::parse_integer(text, 0, most_i64);
    options.seeds = has_seeds ? options.seeds : 1;
  };
  const auto sm_count = [&](Text text) {
    simulator.sm_count = static_cast<int>(cli::parse_integer(text, 1, 256));
  };
  const auto clusters = [&](Text text) {
    for (const i64 cluster : cli::parse_integers(text, 0, most_int)) {
      simulator.clusters.push_back(static_cast<int>(cluster));
    }
  };
  return {{"help", false, [&](Text) { options.wants_help = true; }},
          {"only", true, only},
          {"arch", true, [&](Text text) { add_targets(options, text); }},
          {"shape", true, [&](Text text) { add_shape(options, text); }},
          {"seed", true, seed},
          {"seeds", true, seeds},
          {"values", true, [&](Text text) { add_values(options, text); }},
          {"inputs", true, [&](Text text) { options.input_files.push_back(text); }},
          {"sm-count", true, sm_count},
          {"sync-only", false, [&](Text) { simulator.synchronisation_only = true; }},
          {"clusters", true, clusters},
          {"step-limit", true,
           [&](Text text) { simulator.step_limit = cli::parse_integer(text, 1, most_i64); }},
          {"json", true, [&](Text text) { options.json = text; }},
          {"no-resources", false, [&](Text) { options.inspects = false; }},
          {"warnings-as-errors", false, [&](Text) { options.warnings_fail = true; }}};
}

}  // namespace

std::string usage() {
  return concat("Usage: cubist check FILE.cpp [-I FOLDER] [-D NAME=VALUE] [OPTION...]\n\n",
                check_options);
}

Options parse_options(int argc, char** argv) {
  Options options;
  bool has_seeds = false;
  const std::vector<Option> known = options_for(options, has_seeds);

  // getopt_long gives these, which are no letters, for the long options.
  constexpr int first_code = 256;
  constexpr int bare_word = 1;
  std::vector<option> table(known.size() + 1);
  for (int i = 0; i < std::ssize(known); ++i) {
    table[i] = {known[i].name, known[i].takes_value ? required_argument : no_argument, nullptr,
                first_code + i};
  }

  const Option* last = nullptr;
  for (int code = 0; (code = getopt_long(argc, argv, "-:h", table.data(), nullptr)) != -1;) {
    const std::string word = argv[optind - 1];
    if (code == ':') {
      throw InputError(word + " needs a value; see --help");
    }
    if (code >= first_code || code == 'h') {
      last = &known[code == 'h' ? 0 : code - first_code];
    } else if (code != bare_word || last == nullptr || std::string(last->name) != "inputs") {
      throw InputError(concat("there is no option '", word, "'; see --help"));
    }
    try {
      last->set(optarg != nullptr ? optarg : "");
    } catch (const InputError& error) {
      throw InputError(concat("--", last->name, ": ", error.what()));
    }
  }
  if (optind < argc) {
    throw InputError(concat("the file's main is not run, so nothing takes '", argv[optind], "'"));
  }
  if (options.targets.empty()) {
    options.targets = {sm_90a};
  }
  return options;
}

}  // namespace cubist::checker
