// The parts that `matmul` is made of, for kernels of your own. See docs/reference/components.md.
export module cubist.kernels.components;

export import cubist;

export import :batches;
export import :precision;

export import :epilogue;
export import :epilogues;
export import :finish;
export import :tile_store;

export import :main_loop;
export import :packing;
export import :pipeline_config;
export import :pipelined;
export import :scheduler;
export import :split_sums;
export import :tile_source;
export import :tile_writer;

export import :small_matmul;

export import :buffer_loader;
export import :buffered;
export import :copy_mechanisms;
export import :global_matmul;
export import :loading_strategies;
export import :stage;
export import :tile_matmul;
