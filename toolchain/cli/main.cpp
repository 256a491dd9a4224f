import cubist.command.files;
import cubist.kernels;

int main(int argc, char** argv) {
  return cubist::cli::main_of_cubist(argc, argv, cubist::library::operations());
}
