// The `cubist` command, for any operations. See docs/reference/command-line.md.
module;
#include <string>
#include <vector>

export module cubist.command;

export import cubist.operation.core;

export namespace cubist::op {

/// The whole of a `main` that offers `run`, `emit`, `inspect` and `tune` for these operations. It
/// gives the exit status. `tune` forks, so call it before the process uses CUDA or starts a thread.
int command(int argc, char** argv, const std::vector<const Operation*>& operations);

}  // namespace cubist::op

export namespace cubist::cli {

/// One that the caller handles itself. Help and messages list it; `run` only gains the summary.
struct OtherCommand {
  std::string name;
  std::string summary;
};

int operation_command(int argc, char** argv, const std::vector<const op::Operation*>& operations,
                      const std::vector<OtherCommand>& others);

}  // namespace cubist::cli
