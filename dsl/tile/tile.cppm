// The tile level of the language, written on the thread level: what a team of warps does together.
export module cubist.tile;

export import cubist.thread;
export import :async_copy;
export import :cluster;
export import :copy;
export import :gather;
export import :layout;
export import :lines;
export import :mma;
export import :mma_token;
export import :random;
export import :reduce;
export import :register_layout;
export import :register_tile;
export import :ring;
export import :row_window;
export import :schedule;
export import :shared_tile;
export import :sort;
export import :store_executor;
export import :team;
