import cubist.checker;
import cubist.loadable;

// It is compiled with the user's file, from list_kernels.inc.
extern "C" void cubist_list_kernels(cubist::loadable::File& file);

// The linker calls this in place of any `main` that the file has.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int __wrap_main(int argc, char** argv) {
  cubist::loadable::File file;
  cubist_list_kernels(file);
  return cubist::checker::check_file(file, argc, argv);
}
