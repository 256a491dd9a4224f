// Graphs of tensor operations, their lowering to programs, and the executor that runs those.
export module cubist.graph;

// GCC 15 writes an unreadable module if only the partitions import this directly.
import cubist.runtime;

export import cubist.operation.core;
export import cubist.safetensors;
export import :dag;
export import :executor;
export import :lowering;
export import :nodes;
export import :ops;
