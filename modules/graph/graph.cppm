// Graphs of tensor operations, their lowering to programs, and the executor that runs those.
export module cubist.graph;

export import cubist.safetensors;
export import :dag;
export import :executor;
export import :lowering;
export import :nodes;
export import :ops;
