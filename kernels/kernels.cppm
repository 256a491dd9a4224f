// The library of kernels, written with the public language alone.
export module cubist.kernels;

export import cubist;
export import cubist.kernels.attention;
export import cubist.kernels.conv;
export import cubist.kernels.matmul;
export import cubist.kernels.memory;
