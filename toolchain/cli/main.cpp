#include <vector>

import cubist.command;
import cubist.kernels;

int main(int argc, char** argv) {
  return cubist::op::command(argc, argv, cubist::library::operations());
}
