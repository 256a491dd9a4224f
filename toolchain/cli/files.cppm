// The commands that take a user's own C++ file or start a project. Only the `cubist` program has
// them, since they need its package. See docs/reference/command-line.md.
module;
#include <vector>

export module cubist.command.files;

import cubist.command;

export namespace cubist::cli {

/// The whole of the `cubist` program.
int main_of_cubist(int argc, char** argv, const std::vector<const op::Operation*>& operations);

}  // namespace cubist::cli
