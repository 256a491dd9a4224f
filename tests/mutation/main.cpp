#include <algorithm>
#include <charconv>
#include <cstdio>
#include <exception>
#include <span>
#include <string>
#include <vector>

import mutation;

namespace {

using namespace mutation;
using cubist::detail::concat;
using Words = std::span<const std::string>;

constexpr const char* usage = R"(Usage, from the repository's root:
  cubist-mutate check [--kernels PATTERN] [--sample N] [--seeds N] [--seed N]
      Runs every mutant, or N of them, and each unmutated kernel on 20 or N seeds.
  cubist-mutate list [PATTERN]
      Prints each kernel's mutants.
  cubist-mutate simulate KERNEL MUTANT
      Prints the simulator's verdict. MUTANT may be "unmutated".
  cubist-mutate gpu KERNEL MUTANT MILLISECONDS
      Runs it on the GPU, where a wait that lasts this long traps.

In a pattern of kernels' names, * stands for any text.
Exit status: 0 nothing was wrong, 1 something was, 2 bad input.
)";

int number_from(const std::string& word, int least) {
  int number = 0;
  const char* const end = word.data() + word.size();
  const auto [stop, error] = std::from_chars(word.data(), end, number);
  if (error != std::errc{} || stop != end || number < least) {
    throw InputError(concat("expected a whole number from ", least, ", not '", word, '\''));
  }
  return number;
}

int check(Words words) {
  std::string kernels = "*";
  SurveyOptions options;
  for (; !words.empty(); words = words.subspan(2)) {
    const std::string value = words.size() > 1 ? words[1] : "";
    if (words[0] == "--kernels") {
      kernels = value;
    } else if (words[0] == "--sample") {
      options.sample = number_from(value, 0);
    } else if (words[0] == "--seeds") {
      options.seeds = number_from(value, 1);
    } else if (words[0] == "--seed") {
      options.seed = number_from(value, 0);
    } else {
      throw InputError(concat("there is no option ", words[0], ": see --help"));
    }
  }
  options.has_all_kernels = kernels == "*";

  const std::vector<Reason> reasons = read_reasons("tests/mutation/harmless.md");
  const Survey result = survey(catalogue(kernels), reasons, options);
  std::fputs(result.summary.c_str(), stdout);
  for (const std::string& failure : result.failures) {
    std::printf("FAILED: %s\n", failure.c_str());
  }
  return result.failures.empty() ? 0 : 1;
}

int list(const std::string& kernels) {
  for (const Subject& subject : catalogue(kernels)) {
    for (const Mutant& mutant : mutants_of(subject.program)) {
      std::printf("%s\t%s\t%s\t%s\n", subject.name.c_str(), mutant.name.c_str(),
                  context(mutant).c_str(), mutant.source.c_str());
    }
  }
  return 0;
}

template <class Named>
const Named& named(const std::vector<Named>& all, const std::string& name, const char* kind) {
  const auto found = std::ranges::find(all, name, &Named::name);
  if (found == all.end()) {
    throw InputError(concat("there is no ", kind, " '", name, "': see cubist-mutate list"));
  }
  return *found;
}

Program program_of(const Subject& subject, const std::string& mutant) {
  return mutant == "unmutated"
             ? subject.program
             : named(mutants_of(subject.program), mutant, "mutant").apply(subject.program);
}

int print_result(bool is_right) {
  std::puts(is_right ? "result: right output" : "result: wrong output");
  return is_right ? 0 : 1;
}

int on_simulator(const Subject& subject, const Program& program) {
  const Trial trial = try_on_simulator(subject, program, 0);
  std::puts(describe(trial.verdict).c_str());
  if (trial.verdict.report) {
    std::puts(concat("result: ", name_of(trial.verdict.report->hazard)).c_str());
    return 1;
  }
  return print_result(trial.is_right);
}

int on_gpu(const Subject& subject, const Program& program, int timeout_ms) {
  try {
    return print_result(try_on_gpu(subject, program, timeout_ms));
  } catch (const DeviceFault& fault) {
    const std::string message = fault.what();
    std::printf("%s\nresult: %s\n", message.c_str(),
                message.find("timed out") != std::string::npos ? "wait timed out" : "fault");
    return 1;
  }
}

int run(const std::string& command, Words words) {
  if (command == "check") {
    return check(words);
  }
  if (command == "list" && words.size() <= 1) {
    return list(words.empty() ? "*" : words[0]);
  }
  if ((command == "simulate" && words.size() == 2) || (command == "gpu" && words.size() == 3)) {
    const std::vector<Subject> subjects = catalogue(words[0]);
    const Subject& subject = named(subjects, words[0], "kernel");
    const Program program = program_of(subject, words[1]);
    return command == "gpu" ? on_gpu(subject, program, number_from(words[2], 1))
                            : on_simulator(subject, program);
  }
  std::fputs(usage, command == "--help" ? stdout : stderr);
  return command == "--help" ? 0 : 2;
}

}  // namespace

int main(int count, char** values) {
  const std::vector<std::string> words(values + 1, values + count);
  try {
    return words.empty() ? run("", words) : run(words.front(), std::span(words).subspan(1));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cubist-mutate: %s\n", error.what());
    return 2;
  }
}
