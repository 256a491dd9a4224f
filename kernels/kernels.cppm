// The library of kernels, written with the public language alone.
module;
#include <vector>

export module cubist.kernels;

export import cubist;
export import cubist.kernels.add_rms_norm;
export import cubist.kernels.attention;
export import cubist.kernels.conv;
export import cubist.kernels.matmul;
export import cubist.kernels.memory;
export import cubist.operation;

export namespace cubist::library {

/// Those that the `cubist` command offers.
std::vector<const op::Operation*> operations();

}  // namespace cubist::library
