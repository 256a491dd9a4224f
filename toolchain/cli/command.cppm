// The `cubist` command, for any operations. See docs/reference/command-line.md.
module;
#include <vector>

export module cubist.command;

export import cubist.operation.core;

export namespace cubist::op {

/// The whole of a `main` that offers `run`, `emit`, `inspect` and `tune` for these operations. It
/// gives the exit status. `tune` forks, so call it before the process uses CUDA or starts a thread.
int command(int argc, char** argv, const std::vector<const Operation*>& operations);

}  // namespace cubist::op
