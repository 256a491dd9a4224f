// `cubist check` and `cubist build --loadable` compile this after the user's file.
extern "C" [[gnu::visibility("default")]] void cubist_list_kernels(
    ::cubist::loadable::File& cubist_file) {
  [[maybe_unused]] ::cubist::loadable::Listing cubist_listing{cubist_file};
#pragma cubist list_kernels
}
