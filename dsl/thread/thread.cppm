// The thread level of the language: what one thread computes, and single instructions.
export module cubist.thread;

// GCC 15 writes an unreadable module if only the partitions import these directly.
import cubist.base;
import cubist.ir;

export import cubist.runtime;
export import :any_tensor;
export import :atomics;
export import :barriers;
export import :bits;
export import :bundle;
export import :call_site;
export import :control;
export import :copies;
export import :element;
export import :expand;
export import :fields;
export import :functions;
export import :handle;
export import :hooks;
export import :inline_ptx;
export import :line;
export import :math;
export import :pointer;
export import :scope;
export import :signature;
export import :size;
export import :spec;
export import :staged;
export import :tensor;
export import :tensor_cores;
export import :tensor_map;
export import :tensor_tile;
export import :value;
export import :var;
export import :virtual_tensor;
export import :warp;
