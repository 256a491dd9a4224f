// Checks that an expansion is refused at the right line, in the right words.
module;
#include <initializer_list>
#include <string>
#include <string_view>

export module cubist.refusals;

export import cubist;

export namespace cubist::refusals {

/// Declares that the statement on the next line is the one at fault.
void blame_next_line(Here here = {});
void blame_line(Here here);

/// "file.cpp:12", for the line after the call.
std::string next_line(Here here = {});

class Refusal {
 public:
  /// `expansion` must throw an `ExpansionError` that starts with the blamed file and line.
  explicit Refusal(FunctionRef<void()> expansion);

  void says(std::initializer_list<std::string_view> parts) const;

 private:
  std::string message_;
};

/// `body` gets a scope with one block of 128 threads, and an [8, 64] tensor named x.
Refusal refusal(FunctionRef<void(Scope&, InOut<f32, 2>)> body, const Target& target = sm_90a);

}  // namespace cubist::refusals
