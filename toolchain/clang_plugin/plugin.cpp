// The Clang plugin that Cubist builds with.
