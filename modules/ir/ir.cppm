// The intermediate representation: kernels near PTX, and the host plan that launches them.
// Nothing in namespace cubist::ir is a stable interface.
export module cubist.ir;

export import cubist.base;
export import :attributes;
export import :binding;
export import :kernel;
export import :location;
export import :opcode;
export import :passes;
export import :plan;
export import :program;
export import :residency;
export import :semantics;
