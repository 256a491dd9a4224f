// Devices, their memory, and the programs loaded on them. `import cubist;` exports it.
export module cubist.runtime;

export import cubist.base;
export import cubist.sim.verdict;
export import :compile;
export import :device;
export import :executable;
export import :tensor;
