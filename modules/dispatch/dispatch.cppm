// Finds the best of several kernels for a problem, and remembers it.
export module cubist.dispatch;

export import cubist.dispatch.key;
export import cubist.runtime;
export import :judge;
export import :table;
export import :tuning;
