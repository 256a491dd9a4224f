// A plan's arithmetic in C, by the rules of `ir::ExpressionKind`.
module;
#include <string_view>

module cubist.cuda;

import :support;

namespace cubist::cuda {

std::string_view size_support() {
  return R"c(
/* Sizes. One that overflows or divides by zero has no value, and nor has what is made from it. */

struct cbt_capacity {
  int sm_count;
  int resident_clusters[cbt_most_kernels];
};

struct cbt_failure {
  const char* formula;
  cbt_int left, right;
};

struct cbt_sizes {
  cbt_int values[cbt_most_values];
  const struct cbt_failure* causes[cbt_most_values]; /* null where there is a value */
  struct cbt_failure failures[cbt_most_values];
};

enum cbt_operation {
  cbt_add, cbt_subtract, cbt_multiply, cbt_divide, cbt_remainder, cbt_min, cbt_max,
  cbt_either, /* the max of two conditions */
  cbt_equal, cbt_less_equal
};

static inline bool cbt_evaluate(enum cbt_operation operation, cbt_int a, cbt_int b, cbt_int* result) {
  switch (operation) {
    case cbt_add: return !__builtin_add_overflow(a, b, result);
    case cbt_subtract: return !__builtin_sub_overflow(a, b, result);
    case cbt_multiply: return !__builtin_mul_overflow(a, b, result);
    case cbt_divide:
      if (b == -1) return !__builtin_sub_overflow(0LL, a, result);
      *result = b == 0 ? 0 : a / b;
      return b != 0;
    case cbt_remainder:
      *result = b == 0 ? a : b == -1 ? 0 : a % b;
      return b != 0;
    case cbt_min: *result = a < b ? a : b; break;
    case cbt_max:
    case cbt_either: *result = a > b ? a : b; break;
    case cbt_equal: *result = a == b; break;
    case cbt_less_equal: *result = a <= b; break;
  }
  return true;
}

/* Whether this operand gives the result, whatever the other one is. */
static inline bool cbt_settles(const struct cbt_sizes* sizes, enum cbt_operation operation, int at) {
  return sizes->causes[at] == NULL && ((operation == cbt_multiply && sizes->values[at] == 0) ||
                                       (operation == cbt_either && sizes->values[at] == 1));
}

__attribute__((unused))
static inline void cbt_compute(struct cbt_sizes* sizes, int at, enum cbt_operation operation,
                               int left, int right, const char* formula) {
  const cbt_int a = sizes->values[left], b = sizes->values[right];
  const bool is_exact = cbt_evaluate(operation, a, b, &sizes->values[at]);
  const struct cbt_failure* cause = sizes->causes[sizes->causes[left] != NULL ? left : right];
  if (cause != NULL) {
    if (cbt_settles(sizes, operation, left) || cbt_settles(sizes, operation, right)) return;
    sizes->causes[at] = cause;
  } else if (!is_exact) {
    sizes->failures[at] = (struct cbt_failure){formula, a, b};
    sizes->causes[at] = &sizes->failures[at];
  }
}

__attribute__((unused)) static bool cbt_is_false(const struct cbt_sizes* sizes, int at) {
  return sizes->causes[at] == NULL && sizes->values[at] == 0;
}

__attribute__((unused)) static cubist_status cbt_need(const struct cbt_sizes* sizes, int at) {
  const struct cbt_failure* cause = sizes->causes[at];
  if (cause == NULL) return CUBIST_OK;
  if (cause->right == 0) {
    return cbt_fail(CUBIST_BAD_ARGUMENT,
                    "the size %s divides %lld by zero; if the divisor may be 0, divide by "
                    "max(divisor, 1)", cause->formula, cause->left);
  }
  return cbt_fail(CUBIST_BAD_ARGUMENT,
                  "the size %s overflows 64 bits: its operands are %lld and %lld", cause->formula,
                  cause->left, cause->right);
}
)c";
}

}  // namespace cubist::cuda
