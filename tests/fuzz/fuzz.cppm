// Random well-typed kernels.
export module cubist.fuzz;

export import :forms;
export import :harness;
export import cubist.runtime;
export import cubist.test.recorder;

export namespace cubist::fuzz {

/// A traced kernel's row holds records of this many words: an opcode, the position of its form in
/// `exact_forms()`, three operands and the result.
constexpr int record_words = 6;

/// Appends the kernel that `seed` stands for. It ends, has no race, fails no check, and shows no
/// NaN's bits, so every device must give the same output. If `traced`, its output is instead a
/// record of each random arithmetic operation that ran.
void add_random_kernel(Harness& harness, u64 seed, bool traced = false);

}  // namespace cubist::fuzz
