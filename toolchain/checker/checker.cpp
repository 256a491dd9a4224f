module;
#include <exception>
#include <iostream>
#include <string>
#include <vector>

module cubist.checker;

namespace cubist::checker {
namespace {

constexpr int clean = 0;
constexpr int finding = 1;
constexpr int bad_input = 2;

int check_all(const loadable::File& file, const std::string& path, Options options) {
  if (options.warnings_fail && !options.inspects) {
    throw InputError("--warnings-as-errors needs the compile that --no-resources leaves out");
  }
  if (options.json) {
    check_json_destination(*options.json);
  }
  const Subjects subjects = find_subjects(file, options);
  for (const Omission& omission : subjects.omissions) {
    std::cout << omission.name << ": skipped\n  " << omission.reason << '\n';
  }

  std::vector<Result> results;
  int failed = 0;
  int errors = 0;
  for (const Subject& subject : subjects.programs) {
    const Result& result = results.emplace_back(check(subject, options));
    std::cout << describe(result, options) << std::flush;
    const std::string status = status_of(result, options);
    errors += status == "error" ? 1 : 0;
    failed += status != "error" && status != "clean" ? 1 : 0;
  }
  if (options.json) {
    write_json(path, results, subjects.omissions, options);
  }
  if (results.empty()) {
    throw InputError(concat("nothing in ", path, " was checked",
                            subjects.omissions.empty()
                                ? ". It needs a cubist_exports that adds a program, or a function "
                                  "whose first parameter is a Scope&"
                                : ", since each function was skipped"));
  }

  const auto part = [](auto count, const char* words) {
    return count == 0 ? "" : concat(", ", count, ' ', words);
  };
  std::cout << path << ": " << std::ssize(results) - failed - errors << " clean"
            << part(failed, "failed") << part(errors, "not checked for an error")
            << part(subjects.omissions.size(), "skipped") << '\n';
  if (failed > 0) {
    return finding;
  }
  return errors > 0 || !subjects.omissions.empty() ? bad_input : clean;
}

}  // namespace

int check_file(const loadable::File& file, int argc, char** argv) {
  try {
    // The path stands where getopt_long expects the program's name.
    const Options options = parse_options(argc - 1, argv + 1);
    if (options.wants_help || argc < 2) {
      std::cout << usage();
      return argc < 2 ? bad_input : clean;
    }
    return check_all(file, argv[1], options);
  } catch (const std::exception& error) {
    std::cout.flush();
    std::cerr << "cubist: " << error.what() << '\n';
    return bad_input;
  }
}

}  // namespace cubist::checker
