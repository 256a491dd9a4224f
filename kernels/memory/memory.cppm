// Memory-bound kernels. Tensors may have any strides, and results are the same from run to run.
// Each call has a `_job` form, to inspect, tune or ship it. What cannot be done throws an
// `InputError`.
export module cubist.kernels.memory;

// GCC 15 writes an unreadable module if only the partitions import this directly.
import cubist.untyped;

export import cubist.operation;
export import :functions;
export import :map;
export import :norms;
export import :pool;
export import :random;
export import :reduce;
export import :rowwise;
export import :scan;
export import :tiling;
