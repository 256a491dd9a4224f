// Calling the kernels of a C++ file from outside C++: from Python, or from `cubist check`.
export module cubist.loadable;

export import :file;
export import :kernel;
export import :listing;
