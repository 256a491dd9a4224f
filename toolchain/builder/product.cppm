// What a build can make.
export module cubist.builder:product;

import cubist.base;

export namespace cubist::builder {

enum class Product : u8 {
  program,     ///< that loads the package's libcubist.so, and so links at once
  standalone,  ///< a program that needs only the C library
  checker,     ///< the program of `cubist check`
  loadable,    ///< a shared object, for Python's `cubist.load`
};

}  // namespace cubist::builder
