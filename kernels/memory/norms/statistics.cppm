// The arithmetic of softmax and the norms.
module;
#include <functional>
#include <memory>
#include <vector>

module cubist.kernels.memory:statistics;

import cubist.untyped;
import :partials;
import :rowwise;

namespace cubist::memory {

using Floats = RegisterTile<f32>;

/// The columns of its rows that one block holds.
struct RowPart {
  struct Batch {
    RowWindow window;
    std::function<Floats()> read;
  };

  std::vector<Batch> batches;
  Value<f32> count;  ///< of the columns that lie in the tensor

  using Term = FunctionRef<Floats(const Floats& x, const RowWindow& window)>;

  /// For each row.
  [[nodiscard]] Floats sum_of(Term term) const;
  [[nodiscard]] Floats max_of(Term term) const;
};

/// Statistics have a row for each row of the tensor.
class Normaliser {
 public:
  struct Options {
    DType elements;
    DType results;
    f32 length;
    Value<f32> eps;
  };

  static std::unique_ptr<Normaliser> of(library::rowwise::Kind kind, const Options& options);

  virtual ~Normaliser() = default;

  /// An element that changes no statistics.
  [[nodiscard]] virtual f64 padding() const = 0;

  /// What a thread needs beside its elements, in aligned rows.
  [[nodiscard]] virtual int spare_registers() const { return 24; }

  [[nodiscard]] virtual Partial identity() const = 0;
  [[nodiscard]] virtual Partial statistics(const RowPart& part) const = 0;

  /// Those of whole rows, from a column for each part.
  [[nodiscard]] virtual Partial merged(const Partial& parts) const = 0;
  [[nodiscard]] virtual Floats normalised(const Floats& x, const Partial& row) const = 0;
};

}  // namespace cubist::memory
