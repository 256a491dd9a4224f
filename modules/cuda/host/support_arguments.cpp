// The C counterpart of `ir::Binding`, to which tests/package holds it.
module;
#include <string_view>

module cubist.cuda;

import :support;

namespace cubist::cuda {

std::string_view argument_support() {
  return R"c(
/* Errors. */

static __thread char cbt_message[1024];

__attribute__((format(printf, 2, 3)))
static cubist_status cbt_fail(cubist_status status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(cbt_message, sizeof cbt_message, format, values);
  va_end(values);
  return status;
}

#define CBT_TRY(call)                              \
  do {                                             \
    const cubist_status cbt_status = (call);       \
    if (cbt_status != CUBIST_OK) return cbt_status; \
  } while (0)

/* Arguments. */

typedef long long cbt_int;
typedef unsigned long long cbt_uint;

__attribute__((unused)) static cbt_int cbt_bits(const void* value, size_t size) {
  cbt_int bits = 0;
  memcpy(&bits, value, size);
  return bits;
}

struct cbt_parameter {
  const char* name;
  cubist_type type;
  int element_bytes;
  int rank;
  bool is_written;
  int in_place_with; /* or -1 */
};

struct cbt_argument {
  const cubist_tensor* tensor; /* null for a scalar */
  cbt_int scalar;
};

static cbt_uint cbt_address(const cubist_tensor* tensor) { return (uintptr_t)tensor->data; }

static bool cbt_is_empty(const cubist_tensor* tensor) {
  for (int axis = 0; axis < tensor->rank; ++axis) {
    if (tensor->extents[axis] == 0) return true;
  }
  return false;
}

static const char* cbt_type_name(cubist_type type) {
  static const char* const names[] = {"",    "bool", "i8",   "i16",  "i32", "i64",  "u8",
                                      "u16", "u32",  "u64",  "e4m3", "e5m2", "f16", "bf16",
                                      "tf32", "f32", "f64",  "f16x2", "bf16x2"};
  return type <= CUBIST_BF16X2 ? names[type] : "a type that Cubist lacks";
}

/* C holds a type that it lacks in the unsigned integer of that size, and tf32 in a float. */
static bool cbt_can_hold(cubist_type given, cubist_type expected) {
  switch (given) {
    case CUBIST_UNTYPED: return true;
    case CUBIST_U8:
      return expected == given || expected == CUBIST_BOOL || expected == CUBIST_E4M3 ||
             expected == CUBIST_E5M2;
    case CUBIST_U16: return expected == given || expected == CUBIST_F16 || expected == CUBIST_BF16;
    case CUBIST_U32:
      return expected == given || expected == CUBIST_TF32 || expected == CUBIST_F16X2 ||
             expected == CUBIST_BF16X2;
    case CUBIST_F32: return expected == given || expected == CUBIST_TF32;
    default: return expected == given;
  }
}

static cubist_status cbt_check_tensor(const struct cbt_parameter* parameter,
                                      const cubist_tensor* tensor) {
  const char* name = parameter->name;
  if (tensor->rank != parameter->rank) {
    return cbt_fail(CUBIST_BAD_ARGUMENT, "argument '%s' must have rank %d, but has rank %d", name,
                    parameter->rank, (int)tensor->rank);
  }
  const cubist_type type = cubist_type_of(tensor);
  if (!cbt_can_hold(type, parameter->type)) {
    return cbt_fail(CUBIST_BAD_ARGUMENT,
                    "argument '%s' must have elements of %s, but has %s; convert them, or if only "
                    "the pointer's type is wrong, cast it to void*", name,
                    cbt_type_name(parameter->type), cbt_type_name(type));
  }
  const bool is_empty = cbt_is_empty(tensor);
  double reach = 0; /* in floating point, where it cannot overflow */
  for (int axis = 0; axis < tensor->rank; ++axis) {
    const cbt_int extent = tensor->extents[axis], stride = tensor->strides[axis];
    if (extent < 0 || stride < 0) {
      return cbt_fail(CUBIST_BAD_ARGUMENT,
                      "axis %d of argument '%s' has extent %lld and stride %lld, but neither may "
                      "be negative", axis, name, extent, stride);
    }
    if (!is_empty && parameter->is_written && extent > 1 && stride == 0) {
      return cbt_fail(CUBIST_BAD_ARGUMENT,
                      "argument '%s' is written, but overlaps itself: axis %d has stride 0", name,
                      axis);
    }
    reach += (double)(extent - 1) * (double)stride;
  }
  if (is_empty) return CUBIST_OK;
  if (reach * parameter->element_bytes >= (double)(1LL << 60)) {
    return cbt_fail(CUBIST_BAD_ARGUMENT, "argument '%s' spans 2^60 bytes or more", name);
  }
  if (tensor->data == NULL) {
    return cbt_fail(CUBIST_BAD_ARGUMENT, "argument '%s' is not empty, but its address is null", name);
  }
  const cbt_uint excess = cbt_address(tensor) % (cbt_uint)parameter->element_bytes;
  if (excess != 0) {
    return cbt_fail(CUBIST_BAD_ARGUMENT,
                    "argument '%s' must start at a multiple of %d bytes, the size of %s, but "
                    "starts %llu past one", name, parameter->element_bytes,
                    cbt_type_name(parameter->type), excess);
  }
  return CUBIST_OK;
}

struct cbt_view {
  const cubist_tensor* tensor;
  cbt_uint element_bytes;
};

/* How far a tensor's bytes reach past its address when both are taken modulo `period`. */
static cbt_uint cbt_reach(struct cbt_view view, cbt_uint period) {
  cbt_uint reach = view.element_bytes;
  for (int axis = 0; axis < view.tensor->rank; ++axis) {
    const cbt_uint step = (cbt_uint)view.tensor->strides[axis] * view.element_bytes % period;
    reach += (cbt_uint)(view.tensor->extents[axis] - 1) * step;
  }
  return reach;
}

/* Whether `a` ends before `b` starts, or they keep to different parts of each of `a`'s rows. */
static bool cbt_keeps_clear(struct cbt_view a, struct cbt_view b) {
  const cbt_uint from = cbt_address(a.tensor), to = cbt_address(b.tensor);
  if (from <= to && cbt_reach(a, ~0ULL) <= to - from) return true;
  for (int axis = 0; axis < a.tensor->rank; ++axis) {
    if (a.tensor->extents[axis] == 1 || a.tensor->strides[axis] == 0) continue;
    const cbt_uint period = (cbt_uint)a.tensor->strides[axis] * a.element_bytes;
    const cbt_uint gap = (to % period + period - from % period) % period;
    if (cbt_reach(a, period) <= gap && gap + cbt_reach(b, period) <= period) return true;
  }
  return false;
}

static bool cbt_is_same_view(const cubist_tensor* a, const cubist_tensor* b) {
  if (a->data != b->data || a->rank != b->rank) return false;
  for (int axis = 0; axis < a->rank; ++axis) {
    if (a->extents[axis] != b->extents[axis]) return false;
    if (a->extents[axis] > 1 && a->strides[axis] != b->strides[axis]) return false;
  }
  return true;
}

static cubist_status cbt_check_pair(const struct cbt_parameter* parameters,
                                    const struct cbt_argument* arguments, int written, int other) {
  const struct cbt_parameter *first = &parameters[written], *second = &parameters[other];
  const struct cbt_view a = {arguments[written].tensor, (cbt_uint)first->element_bytes};
  const struct cbt_view b = {arguments[other].tensor, (cbt_uint)second->element_bytes};
  if (a.tensor == NULL || b.tensor == NULL || cbt_is_empty(a.tensor) || cbt_is_empty(b.tensor) ||
      cbt_keeps_clear(a, b) || cbt_keeps_clear(b, a)) {
    return CUBIST_OK;
  }
  const bool in_place = first->in_place_with == other || second->in_place_with == written;
  if (in_place && first->type == second->type && cbt_is_same_view(a.tensor, b.tensor)) {
    return CUBIST_OK;
  }
  return cbt_fail(CUBIST_BAD_ARGUMENT,
                  "argument '%s' is written, but overlaps argument '%s'; pass tensors that share "
                  "no element%s", first->name, second->name,
                  in_place ? ", or the very same view for both" : "");
}

static cubist_status cbt_check_arguments(const struct cbt_parameter* parameters,
                                         const struct cbt_argument* arguments, int count) {
  for (int i = 0; i < count; ++i) {
    if (arguments[i].tensor != NULL) CBT_TRY(cbt_check_tensor(&parameters[i], arguments[i].tensor));
  }
  for (int written = 0; written < count; ++written) {
    for (int other = 0; parameters[written].is_written && other < count; ++other) {
      if (other != written) CBT_TRY(cbt_check_pair(parameters, arguments, written, other));
    }
  }
  return CUBIST_OK;
}

/* Only the `bytes` that the call uses count, so a workspace may be the start of a larger block. */
static cubist_status cbt_check_workspace(const struct cbt_parameter* parameters,
                                         const struct cbt_argument* arguments, int count,
                                         void* workspace, cbt_int bytes) {
  const cubist_tensor used = cubist_vector(workspace, bytes);
  const struct cbt_view a = {&used, 1};
  for (int i = 0; bytes > 0 && i < count; ++i) {
    const struct cbt_view b = {arguments[i].tensor, (cbt_uint)parameters[i].element_bytes};
    if (b.tensor == NULL || cbt_is_empty(b.tensor) || cbt_keeps_clear(a, b) || cbt_keeps_clear(b, a)) {
      continue;
    }
    return cbt_fail(CUBIST_BAD_ARGUMENT,
                    "the workspace's %lld bytes overlap argument '%s'; give it memory of its own",
                    bytes, parameters[i].name);
  }
  return CUBIST_OK;
}
)c";
}

}  // namespace cubist::cuda
