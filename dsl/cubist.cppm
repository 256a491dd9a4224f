// All that a kernel's author needs: the language, and the devices that run it.
export module cubist;

export import cubist.thread;
export import cubist.tile;
