// The vocabulary that every layer shares with users: numbers, targets, errors and the names of
// hardware options. `import cubist;` exports it.
export module cubist.base;

export import :errors;
export import :numbers;
export import :options;
export import :standard;
export import :target;
export import :text;
