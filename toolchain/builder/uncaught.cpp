// Linked into the programs that the command builds. An exception that leaves `main`, such as a race
// report, is then printed as it stands, where C++ would abort.
#include <cstdio>
#include <cstdlib>
#include <exception>

namespace {

[[noreturn]] void report_uncaught() {
  std::fflush(nullptr);
  try {
    if (const std::exception_ptr thrown = std::current_exception()) {
      std::rethrow_exception(thrown);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    std::_Exit(EXIT_FAILURE);
  } catch (...) {
    std::fputs("an exception that is no std::exception was not caught\n", stderr);
  }
  std::abort();
}

[[gnu::constructor]] void install_handler() {
  std::set_terminate(report_uncaught);
}

}  // namespace
