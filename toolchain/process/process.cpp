module;
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <limits>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

module cubist.process;

import cubist.files;

namespace cubist::detail {
namespace {

namespace fs = std::filesystem;

std::string reason(int error) {
  return std::generic_category().message(error);
}

std::string temporary_folder() {
  std::error_code error;
  const fs::path folder = fs::temp_directory_path(error);
  if (error) {
    throw CompileError(
        concat("cannot make a temporary folder: ", error.message(), "; check TMPDIR"));
  }
  return folder;
}

std::vector<char*> pointers_to(CommandLine& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) {
    pointers.push_back(word.data());
  }
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

Scratch::Scratch() : Scratch(temporary_folder()) {}

Scratch::Scratch(const std::string& parent) : folder_(parent + "/cubist-XXXXXX") {
  if (mkdtemp(folder_.data()) == nullptr) {
    throw CompileError(concat("cannot make a temporary folder in ", parent, ": ", reason(errno)));
  }
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

std::string Scratch::path(std::string_view name) const {
  return concat(folder_, '/', name);
}

void Scratch::write(std::string_view name, std::string_view contents) const {
  try {
    replace_file(path(name), contents);
  } catch (const InputError& error) {
    throw CompileError(concat("cannot write ", path(name), ": ", error.what()));
  }
}

std::string Scratch::read(std::string_view name) const {
  try {
    return read_file(path(name), std::numeric_limits<i64>::max());
  } catch (const InputError& error) {
    throw CompileError(concat("cannot read ", path(name), ": ", error.what()));
  }
}

Finished run_program(const Scratch& scratch, CommandLine command, Errors errors) {
  const std::string log = scratch.path("log");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(),
                                   O_WRONLY | O_CREAT | O_TRUNC, S_IRUSR | S_IWUSR);
  if (errors == Errors::captured) {
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  }
  pid_t child = 0;
  const int error = posix_spawn(&child, command[0].c_str(), &actions, nullptr,
                                pointers_to(command).data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw CompileError(concat("cannot run ", command[0], ": ", reason(error)));
  }

  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) {
      throw CompileError(concat("cannot wait for ", command[0], ": ", reason(errno)));
    }
  }
  Finished finished{.succeeded = status == 0, .output = scratch.read("log")};
  if (WIFSIGNALED(status)) {
    throw CompileError(concat(command[0], " was killed:\n", finished.output));
  }
  return finished;
}

void become(const std::string& program, CommandLine arguments) {
  execv(program.c_str(), pointers_to(arguments).data());
  throw CompileError(concat("cannot run ", program, ": ", reason(errno)));
}

}  // namespace cubist::detail
