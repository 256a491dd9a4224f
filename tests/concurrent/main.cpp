#include <CLI/CLI.hpp>
#include <algorithm>
#include <exception>
#include <iostream>
#include <optional>
#include <string>
#include <thread>

import concurrent;
import concurrent.campaign;
import cubist.cuda;
import cubist.files;

namespace {

using namespace concurrent;

void show(u64 seed) {
  const Specimen specimen = generate(seed);
  const Judgement judgement = judge(specimen);
  const Group& group = specimen.group;
  std::cout << cuda::emit_cuda(specimen.program).text << "\n/* " << specimen.groups_on_gpu
            << (group.is_cluster ? " clusters of " : " groups of ") << group.blocks << " x "
            << group.threads << " threads\nfeatures: " << detail::join(specimen.features, "; ")
            << "\nweakenings: " << detail::join(specimen.weakenings, "; ") << '\n'
            << judgement.verdict << '\n';
  if (judgement.standing == Standing::undetermined) {
    std::cout << "its bits depend on the schedule\n";
  } else if (judgement.standing == Standing::counts) {
    std::cout << (judgement.bits == specimen.computed_on_host() ? "equal to" : "different from")
              << " the host's computation\n";
  }
  std::cout << "*/\n";
}

}  // namespace

int main(int argc, char** argv) {
  CampaignOptions options{.jobs =
                              std::max(1, static_cast<int>(std::thread::hardware_concurrency()))};
  std::optional<u64> shown;
  std::string json;

  CLI::App app(
      "Generates concurrent programs, and checks that those which the simulator calls clean give "
      "its bits on a GPU.",
      "cubist-concurrent");
  app.footer("Exit status: 0 all the same, 1 one differs or fails or too few ran, 2 bad input.");
  app.option_defaults()->always_capture_default();
  app.add_option("--count", options.count, "Programs that are clean and determined")
      ->check(CLI::PositiveNumber);
  app.add_option("--first-seed", options.first_seed, "The first program's seed");
  app.add_option("--jobs", options.jobs, "Processes that simulate and compile")
      ->check(CLI::Range(1, 512));
  app.add_option("--runs", options.runs, "Launches of each program")->check(CLI::Range(1, 1000));
  app.add_option("--seconds", options.seconds, "Start nothing more after this long")
      ->check(CLI::PositiveNumber);
  app.add_option("--json", json, "A file for the counts, and the programs that differ or fail");
  CLI::Option* const write = app.add_option("--write-clang", options.write_clang,
                                            "Run nothing, and write Clang's cubins to this folder");
  app.add_option("--run-clang", options.run_clang, "Run the programs in such a folder")
      ->check(CLI::ExistingDirectory)
      ->excludes(write);
  app.add_flag("--simulate", options.simulates, "Run on the simulator, in place of a GPU");
  app.add_option("--show", shown, "Print the CUDA and the verdict of the program with this seed");
  try {
    app.parse(argc, argv);
    if (shown) {
      show(*shown);
      return 0;
    }
    const Findings findings = run_campaign(options);
    std::cout << findings.summary;
    if (!json.empty()) {
      detail::replace_file(json, findings.json);
    }
    return findings.passed ? 0 : 1;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    std::cerr << "cubist-concurrent: " << error.what() << '\n';
    return 2;
  }
}
