// Random concurrent programs, some with their synchronisation weakened. If the simulator calls one
// clean, a GPU must give the simulator's bits.
export module concurrent;

export import cubist.thread;
export import :specimen;
