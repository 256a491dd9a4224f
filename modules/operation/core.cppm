// Operations with their types erased: what the command, graphs and other front ends work with.
// `cubist.operation` makes one from a description.
export module cubist.operation.core;

export import cubist.dispatch;
export import cubist.reference;
export import :call;
export import :operands;
export import :run;
export import :settings;
