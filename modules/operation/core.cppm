// Operations with their types erased: what the command, graphs and other front ends work with.
// `cubist.operation` makes one from a description.
export module cubist.operation.core;

// GCC 15 writes an unreadable module if only the partitions import these directly.
import cubist.dispatch;
import cubist.dispatch.calls;
import cubist.reference;

// Not `cubist.dispatch` and `cubist.reference`, whose names a program may have taken for its own.
export import cubist.runtime;
export import :call;
export import :operands;
export import :run;
export import :settings;
