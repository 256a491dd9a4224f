module;
#include <limits>
#include <optional>
#include <string>
#include <vector>

module cubist.thread;

import cubist.ir;

namespace cubist {

FastDivisor::FastDivisor(const Size& divisor, Here here) : divisor_(divisor) {
  const CallSite site{here};
  detail::require((divisor >= 1) & (divisor <= std::numeric_limits<i32>::max()),
                  "a FastDivisor lies between 1 and 2147483647, but this one is {}", {divisor});
}

FastDivisor::Result FastDivisor::divide(const Value<i32>& dividend, Here here) const {
  const CallSite site{here};
  detail::promise(dividend.any(), {.lowest = 0,
                                   .breach = "a FastDivisor is given the negative dividend {}",
                                   .remedy = "guard the division, or use / and %"});
  const Value<u32> number = cast<u32>(dividend);
  if (divisor_.known()) {
    return {.quotient = cast<i32>(number / divisor_), .remainder = cast<i32>(number % divisor_)};
  }
  // With m = ceil(2^62 / d), the error of n * m / 2^62 is under 2^-31, which is less than 1 / d.
  const Value<u64> multiplier = ceil_div(Size{i64{1} << 62}, divisor_);
  const Value<i32> quotient = cast<i32>(multiply_high(cast<u64>(number) << 2, multiplier));
  return {.quotient = quotient, .remainder = dividend - quotient * divisor_};
}

}  // namespace cubist
