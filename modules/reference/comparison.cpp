module;
#include <cmath>
#include <sstream>
#include <string>

module cubist.reference;

import cubist.runtime;

namespace cubist::reference {

void Comparison::add(i64 row, i64 column, f64 found, f64 exact, f64 slack) {
  const auto rounded = [&](f64 value) { return decode(dtype_, encode(dtype_, value)); };
  const f64 reach = std::isfinite(slack) ? slack : 0;
  // Rounding to an integer type saturates, which must not pass for the result.
  const bool is_near = !is_integer(dtype_) || std::abs(found - exact) < reach + 1;
  const bool right = std::isnan(exact) ? std::isnan(found)
                                       : is_near && rounded(exact - reach) <= found &&
                                             found <= rounded(exact + reach);
  ++checked_;
  if (!right || std::isfinite(found - exact)) {
    error_squares_ += (found - exact) * (found - exact);
    exact_squares_ += exact * exact;
  }
  if (!right && wrong_++ == 0) {
    std::ostringstream text;
    text.precision(9);
    text << "row " << row << ", column " << column << " is " << found << " and should be " << exact;
    first_wrong_ = text.str();
  }
}

f64 Comparison::relative_error() const {
  return error_squares_ == 0 ? 0 : std::sqrt(error_squares_ / exact_squares_);
}

std::string Comparison::describe() const {
  std::ostringstream text;
  text.precision(2);
  text << (passed() ? "passed" : "FAILED") << ": relative error " << std::scientific
       << relative_error() << " against f64, over ";
  if (checked_ == size_) {
    text << "all " << size_ << " elements";
  } else {
    text << "a sample of " << checked_ << " of " << size_ << " elements";
  }
  if (!passed()) {
    text << "; " << wrong_ << " wrong; " << first_wrong_;
  }
  return text.str();
}

}  // namespace cubist::reference
