// The four commands, for an operation of the project's own.
#include <vector>

import cubist.command;
import samples.quantise;

int main(int argc, char** argv) {
  return cubist::op::command(argc, argv, {&cubist::op::operation<samples::Quantise>()});
}
