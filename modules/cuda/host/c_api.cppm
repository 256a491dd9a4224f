// The declarations that all generated headers share. One file may include the headers of several
// libraries, made by different releases, so each guarded part keeps its meaning and its layout.
module;
#include <string>
#include <string_view>

module cubist.cuda:c_api;

import cubist.ir;
import :text;

namespace cubist::cuda {

constexpr std::string_view tensor_declarations = R"c(
#ifndef CUBIST_C_API_1
#define CUBIST_C_API_1

typedef enum cubist_status {
  CUBIST_OK = 0,
  CUBIST_BAD_ARGUMENT = 1, /* nothing was launched */
  CUBIST_NO_DRIVER = 2,
  CUBIST_OLD_DRIVER = 3,
  CUBIST_NO_DEVICE = 4, /* no GPU, or none of an architecture that the kernels were built for */
  CUBIST_OUT_OF_MEMORY = 5,
  CUBIST_DRIVER_ERROR = 6
} cubist_status;

/* The same type as cudaStream_t and CUstream. */
typedef struct CUstream_st* cubist_stream;

/* A view of device memory. Axes go outermost first, and strides count elements. */
typedef struct cubist_tensor {
  void* data;
  int32_t rank;
  int64_t extents[8];
  int64_t strides[8];
} cubist_tensor;

/* A row-major tensor with no gaps. */
static inline cubist_tensor cubist_dense(const void* data, int32_t rank, const int64_t* extents) {
  cubist_tensor tensor = {(void*)(uintptr_t)data, rank, {0}, {0}};
  uint64_t stride = 1;
  for (int32_t axis = rank <= 8 ? rank : 0; axis-- > 0;) {
    tensor.extents[axis] = extents[axis];
    tensor.strides[axis] = (int64_t)stride;
    stride *= (uint64_t)extents[axis];
  }
  return tensor;
}

static inline cubist_tensor cubist_vector(const void* data, int64_t length) {
  return cubist_dense(data, 1, &length);
}

static inline cubist_tensor cubist_matrix(const void* data, int64_t rows, int64_t columns) {
  const int64_t extents[2] = {rows, columns};
  return cubist_dense(data, 2, extents);
}

#endif
)c";
static_assert(ir::max_rank == 8 && ir::workspace_alignment == 256, "the C API has fixed these");

constexpr std::string_view type_declarations = R"c(
#ifndef CUBIST_C_API_1_TYPES
#define CUBIST_C_API_1_TYPES

typedef enum cubist_type {
  CUBIST_UNTYPED = 0, /* passes for any type */
  CUBIST_BOOL, CUBIST_I8, CUBIST_I16, CUBIST_I32, CUBIST_I64,
  CUBIST_U8, CUBIST_U16, CUBIST_U32, CUBIST_U64,
  CUBIST_E4M3, CUBIST_E5M2, CUBIST_F16, CUBIST_BF16, CUBIST_TF32, CUBIST_F32, CUBIST_F64,
  CUBIST_F16X2, CUBIST_BF16X2,
  CUBIST_FOREIGN = 255 /* one that Cubist lacks; it passes for none */
} cubist_type;

/* A tensor of rank 7 or less holds its type in its last, unused stride, added to this number. So a
   tensor that is filled in by hand, or whose address is replaced, is untyped. */
static inline uint64_t cbt_type_origin(const void* data) {
  return ((uint64_t)(uintptr_t)data + 1) * 0x9e3779b97f4a7c15ULL;
}

/* The same view, of elements of this type. A call refuses it where it expects another. */
static inline cubist_tensor cubist_typed(cubist_tensor tensor, cubist_type type) {
  if (tensor.rank < 8) tensor.strides[7] = (int64_t)(cbt_type_origin(tensor.data) + (uint64_t)type);
  return tensor;
}

static inline cubist_type cubist_type_of(const cubist_tensor* tensor) {
  const uint64_t type = (uint64_t)tensor->strides[7] - cbt_type_origin(tensor->data);
  return tensor->rank < 8 && type <= CUBIST_FOREIGN ? (cubist_type)type : CUBIST_UNTYPED;
}

/* cubist_dense, cubist_vector and cubist_matrix take the type from their pointer, if it is to one
   of these. Any other, such as void or char, leaves the tensor untyped. */
#if defined(__FLT16_MAX__) && !defined(__CUDACC__)
#define CBT_FLOAT16(X) X(_Float16, CUBIST_F16)
#else
#define CBT_FLOAT16(X)
#endif
#define CBT_ELEMENTS(X)                                                                            \
  X(bool, CUBIST_BOOL) X(float, CUBIST_F32) X(double, CUBIST_F64) X(int8_t, CUBIST_I8)             \
  X(int16_t, CUBIST_I16) X(int32_t, CUBIST_I32) X(long, CUBIST_I64) X(long long, CUBIST_I64)       \
  X(uint8_t, CUBIST_U8) X(uint16_t, CUBIST_U16) X(uint32_t, CUBIST_U32)                            \
  X(unsigned long, CUBIST_U64) X(unsigned long long, CUBIST_U64) CBT_FLOAT16(X)

#ifdef __cplusplus
extern "C++" {
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

#define CBT_OVERLOAD(element, type) \
  inline cubist_type cbt_pointee(const element*) { return type; }
CBT_ELEMENTS(CBT_OVERLOAD)
CBT_OVERLOAD(__half, CUBIST_F16)
CBT_OVERLOAD(__half2, CUBIST_F16X2)
CBT_OVERLOAD(__nv_bfloat16, CUBIST_BF16)
CBT_OVERLOAD(__nv_bfloat162, CUBIST_BF16X2)
CBT_OVERLOAD(__nv_fp8_e4m3, CUBIST_E4M3)
CBT_OVERLOAD(__nv_fp8_e5m2, CUBIST_E5M2)
CBT_OVERLOAD(void, CUBIST_UNTYPED)

template <class CbtElement>
static inline cubist_tensor cubist_dense(const CbtElement* data, int32_t rank,
                                         const int64_t* extents) {
  return cubist_typed(cubist_dense(static_cast<const void*>(data), rank, extents), cbt_pointee(data));
}

template <class CbtElement>
static inline cubist_tensor cubist_vector(const CbtElement* data, int64_t length) {
  return cubist_dense(data, 1, &length);
}

template <class CbtElement>
static inline cubist_tensor cubist_matrix(const CbtElement* data, int64_t rows, int64_t columns) {
  const int64_t extents[2] = {rows, columns};
  return cubist_dense(data, 2, extents);
}
}
#else
#define CBT_ASSOCIATE(element, type) element*: type, const element*: type,
#define CBT_POINTEE(data) \
  __extension__ _Generic((data), CBT_ELEMENTS(CBT_ASSOCIATE) default: CUBIST_UNTYPED)
#define cubist_dense(data, ...) cubist_typed(cubist_dense(data, __VA_ARGS__), CBT_POINTEE(data))
#define cubist_vector(data, ...) cubist_typed(cubist_vector(data, __VA_ARGS__), CBT_POINTEE(data))
#define cubist_matrix(data, ...) cubist_typed(cubist_matrix(data, __VA_ARGS__), CBT_POINTEE(data))
#endif

#endif

/* For a file that has included <dlpack/dlpack.h> first. */
#if defined(DLPACK_DLPACK_H_) && !defined(CUBIST_C_API_1_DLPACK)
#define CUBIST_C_API_1_DLPACK

static inline cubist_type cbt_dlpack_type(DLDataType dtype) {
  /* DLPack's codes, as numbers since older headers lack some of the names; bits; lanes; ours. */
  static const int known[][4] = {
      {0, 8, 1, CUBIST_I8},    {0, 16, 1, CUBIST_I16},  {0, 32, 1, CUBIST_I32},
      {0, 64, 1, CUBIST_I64},  {1, 8, 1, CUBIST_U8},    {1, 16, 1, CUBIST_U16},
      {1, 32, 1, CUBIST_U32},  {1, 64, 1, CUBIST_U64},  {2, 16, 1, CUBIST_F16},
      {2, 32, 1, CUBIST_F32},  {2, 64, 1, CUBIST_F64},  {2, 16, 2, CUBIST_F16X2},
      {4, 16, 1, CUBIST_BF16}, {4, 16, 2, CUBIST_BF16X2}, {6, 8, 1, CUBIST_BOOL},
      {10, 8, 1, CUBIST_E4M3}, {12, 8, 1, CUBIST_E5M2}};
  for (size_t i = 0; i < sizeof known / sizeof known[0]; ++i) {
    if (known[i][0] == dtype.code && known[i][1] == dtype.bits && known[i][2] == dtype.lanes) {
      return (cubist_type)known[i][3];
    }
  }
  return CUBIST_FOREIGN;
}

/* A typed view of a DLPack tensor in device memory. */
static inline cubist_tensor cubist_from_dlpack(const DLTensor* source) {
  const void* data = (const void*)((uintptr_t)source->data + source->byte_offset);
  cubist_tensor tensor = cubist_dense(data, source->ndim, source->shape);
  for (int32_t axis = 0; source->strides != NULL && axis < tensor.rank && axis < 8; ++axis) {
    tensor.strides[axis] = source->strides[axis];
  }
  return cubist_typed(tensor, cbt_dlpack_type(source->dtype));
}

#endif
)c";

/// The `cubist_type` of a type, by its name.
std::string type_constant(DType type) {
  std::string name(name_of(type));
  for (char& c : name) {
    c = c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
  }
  return "CUBIST_" + name;
}

}  // namespace cubist::cuda
