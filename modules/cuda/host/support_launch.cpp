// The C that chooses among a function's programs, and launches one by its plan.
module;
#include <string_view>

module cubist.cuda;

import :support;

namespace cubist::cuda {

std::string_view launch_support() {
  return R"c(
/* Programs. A field of type cbt_value is an index into the values that `bind` computes. */

typedef int cbt_value;

/* What is learnt about a device is kept for this many. Any other is asked at each call. */
enum { cbt_most_devices = 64 };

struct cbt_map {
  const char* name;
  int type, element_bytes, rank, swizzle, promotion, fill;
  cbt_value address, extents[5], byte_strides[4];
  unsigned box[5], element_strides[5];
  int lower_corner[3], upper_corner[3];
  unsigned channels, pixels; /* 0 unless the map is for im2col */
};

struct cbt_kernel {
  const char* entry_point;
  unsigned block_size, cluster_size;
  int shared_bytes, blocks_per_sm;
  bool asks_residency;
  int usual_clusters; /* that are resident, for when there is no device to ask */
  bool is_dependent;
  cbt_value blocks;
  int first_map, map_count;
  int parameter_count;
  cbt_value parameters[cbt_most_parameters];
  void* handle;
  int resident_clusters[cbt_most_devices + 1];
};

struct cbt_scratch {
  cbt_value offset, bytes;
  bool is_zeroed;
};

struct cbt_program {
  int capability;
  bool needs_exact_capability;
  int usual_sm_count;
  const cbt_uint* cubin;
  cubist_status (*bind)(const struct cbt_argument*, const struct cbt_capacity*, void* workspace,
                        struct cbt_sizes*);
  const struct cbt_map* maps;
  const struct cbt_scratch* scratch;
  int scratch_count;
  struct cbt_kernel* kernels;
  int kernel_count;
  void* library;
  cbt_uint ready_devices; /* one bit each */
};

struct cbt_function {
  const struct cbt_parameter* parameters;
  int parameter_count;
  struct cbt_program* const* programs;
  int program_count;
  const char* architectures;
};

static int cbt_slot(const struct cbt_device* device) {
  return device->handle < cbt_most_devices ? device->handle : cbt_most_devices;
}

/* As ir::resident_clusters: no more than fit, nor than blocks_per_sm on each SM, and at least 1. */
static cubist_status cbt_ask_residency(struct cbt_kernel* kernel, const struct cbt_device* device) {
  int fitting = 0;
  if (kernel->cluster_size == 1) {
    CBT_TRY(CBT_CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor, &fitting, kernel->handle,
                     (int)kernel->block_size, (size_t)kernel->shared_bytes));
    fitting *= device->sm_count;
  } else {
    struct cbt_attribute cluster = {cbt_cluster_size, {{kernel->cluster_size, 1, 1}}};
    const struct cbt_launch launch = {{kernel->cluster_size, 1, 1}, {kernel->block_size, 1, 1},
                                      (unsigned)kernel->shared_bytes, NULL, &cluster, 1};
    CBT_TRY(CBT_CALL(cuOccupancyMaxActiveClusters, &fitting, kernel->handle, &launch));
  }
  const int promised = device->sm_count * kernel->blocks_per_sm / (int)kernel->cluster_size;
  const int clusters = fitting < promised ? fitting : promised;
  kernel->resident_clusters[cbt_slot(device)] = clusters > 1 ? clusters : 1;
  return CUBIST_OK;
}

static cubist_status cbt_load_kernels(struct cbt_program* program, const struct cbt_device* device) {
  if (program->library == NULL) {
    void* library = NULL;
    CBT_TRY(CBT_CALL(cuLibraryLoadData, &library, program->cubin, NULL, NULL, 0, NULL, NULL, 0));
    program->library = library;
  }
  for (int i = 0; i < program->kernel_count; ++i) {
    struct cbt_kernel* kernel = &program->kernels[i];
    if (kernel->handle == NULL) {
      CBT_TRY(CBT_CALL(cuLibraryGetKernel, &kernel->handle, program->library, kernel->entry_point));
    }
    CBT_TRY(CBT_CALL(cuKernelSetAttribute, cbt_dynamic_shared_limit, kernel->shared_bytes,
                     kernel->handle, device->handle));
    if (kernel->asks_residency) CBT_TRY(cbt_ask_residency(kernel, device));
  }
  return CUBIST_OK;
}

/* Loading is no part of a graph that the caller may be capturing. */
static cubist_status cbt_load_outside_capture(struct cbt_program* program,
                                              const struct cbt_device* device) {
  const cbt_uint bit = device->handle < cbt_most_devices ? 1ULL << device->handle : 0;
  int mode = cbt_relaxed_capture;
  if ((program->ready_devices & bit) != 0) return CUBIST_OK;
  CBT_TRY(CBT_CALL(cuThreadExchangeStreamCaptureMode, &mode));
  const cubist_status status = cbt_load_kernels(program, device);
  CBT_TRY(CBT_CALL(cuThreadExchangeStreamCaptureMode, &mode));
  if (status == CUBIST_OK) program->ready_devices |= bit;
  return status;
}

static cubist_status cbt_encode(const struct cbt_map* recipe, const cbt_int* values,
                                struct cbt_tensor_map* map) {
  cbt_uint extents[5] = {0}, strides[4] = {0};
  double span = recipe->element_bytes;
  memset(map, 0, sizeof *map);
  for (int axis = 0; axis < recipe->rank; ++axis) {
    extents[axis] = (cbt_uint)values[recipe->extents[axis]];
    if (extents[axis] == 0) return CUBIST_OK;
    if (axis > 0) strides[axis - 1] = (cbt_uint)values[recipe->byte_strides[axis - 1]];
    span += (double)(extents[axis] - 1) * (axis > 0 ? (double)strides[axis - 1] : recipe->element_bytes);
  }
  void* address = (void*)(uintptr_t)values[recipe->address];
  const unsigned rank = (unsigned)recipe->rank;
  const int result =
      recipe->pixels == 0
          ? cbt_driver.cuTensorMapEncodeTiled(map, recipe->type, rank, address, extents, strides,
                                              recipe->box, recipe->element_strides, 0,
                                              recipe->swizzle, recipe->promotion, recipe->fill)
          : cbt_driver.cuTensorMapEncodeIm2col(map, recipe->type, rank, address, extents, strides,
                                               recipe->lower_corner, recipe->upper_corner,
                                               recipe->channels, recipe->pixels,
                                               recipe->element_strides, 0, recipe->swizzle,
                                               recipe->promotion, recipe->fill);
  if (result == cbt_invalid_value) {
    return cbt_fail(CUBIST_BAD_ARGUMENT,
                    "the driver refused the tensor map '%s'; its address and strides must be "
                    "multiples of 16 bytes, its extents at most 2^32 and its strides below 2^40",
                    recipe->name);
  }
  CBT_TRY(cbt_check(result, "encoding a tensor map"));
  /* Drivers up to CUDA 13.1 set a bit that must be clear for tensors under 128 KiB. */
  if (cbt_driver.version <= 13010 && span < 128 * 1024) map->opaque[1] &= ~(1ULL << 21);
  return CUBIST_OK;
}

static cubist_status cbt_prepare(const struct cbt_program* program, const struct cbt_kernel* kernel,
                                 const cbt_int* values, struct cbt_tensor_map* maps) {
  const cbt_int blocks = values[kernel->blocks];
  if (blocks < 0 || blocks > INT32_MAX || blocks % kernel->cluster_size != 0) {
    return cbt_fail(CUBIST_BAD_ARGUMENT,
                    "%s cannot have %lld blocks: a grid has 0 to 2^31 - 1, in whole clusters of %u",
                    kernel->entry_point, blocks, kernel->cluster_size);
  }
  for (int i = kernel->first_map; blocks != 0 && i < kernel->first_map + kernel->map_count; ++i) {
    CBT_TRY(cbt_encode(&program->maps[i], values, &maps[i]));
  }
  return CUBIST_OK;
}

static cubist_status cbt_launch_kernel(const struct cbt_kernel* kernel, cbt_int* values,
                                       struct cbt_tensor_map* maps, cubist_stream stream,
                                       bool may_overlap) {
  struct cbt_attribute attributes[2] = {{cbt_cluster_size, {{kernel->cluster_size, 1, 1}}},
                                        {cbt_may_overlap, {{1}}}};
  const bool has_cluster = kernel->cluster_size > 1, overlaps = kernel->is_dependent && may_overlap;
  const struct cbt_launch launch = {{(unsigned)values[kernel->blocks], 1, 1},
                                    {kernel->block_size, 1, 1},
                                    (unsigned)kernel->shared_bytes,
                                    stream,
                                    has_cluster ? attributes : attributes + 1,
                                    (unsigned)(has_cluster + overlaps)};
  void* parameters[cbt_most_maps + cbt_most_parameters];
  void** next = parameters;
  for (int i = 0; i < kernel->map_count; ++i) *next++ = &maps[kernel->first_map + i];
  /* The driver reads a narrower parameter from a value's low bytes. */
  for (int i = 0; i < kernel->parameter_count; ++i) *next++ = &values[kernel->parameters[i]];
  return CBT_CALL(cuLaunchKernelEx, &launch, kernel->handle, parameters, NULL);
}

static cubist_status cbt_run(struct cbt_program* program, const struct cbt_device* device,
                             cbt_int* values, void* workspace, cubist_stream stream) {
  struct cbt_tensor_map maps[cbt_most_maps];
  pthread_mutex_lock(&cbt_mutex);
  const cubist_status status = cbt_load_outside_capture(program, device);
  pthread_mutex_unlock(&cbt_mutex);
  CBT_TRY(status);

  /* All that can be refused is refused before anything is written. */
  for (int i = 0; i < program->kernel_count; ++i) {
    CBT_TRY(cbt_prepare(program, &program->kernels[i], values, maps));
  }
  bool may_overlap = true; /* a kernel, but not the zeroing of its own workspace */
  for (int i = 0; i < program->scratch_count; ++i) {
    const struct cbt_scratch* scratch = &program->scratch[i];
    if (!scratch->is_zeroed || values[scratch->bytes] <= 0) continue;
    CBT_TRY(CBT_CALL(cuMemsetD8Async, (uintptr_t)workspace + (cbt_uint)values[scratch->offset], 0,
                     (size_t)values[scratch->bytes], stream));
    may_overlap = false;
  }
  for (int i = 0; i < program->kernel_count; ++i) {
    if (values[program->kernels[i].blocks] == 0) continue;
    CBT_TRY(cbt_launch_kernel(&program->kernels[i], values, maps, stream, may_overlap));
    may_overlap = true;
  }
  return CUBIST_OK;
}

static bool cbt_suits(const struct cbt_program* program, const struct cbt_device* device) {
  if (program->needs_exact_capability) return device->capability == program->capability;
  return device->capability / 10 == program->capability / 10 &&
         device->capability >= program->capability;
}

static int cbt_shared_bytes(const struct cbt_program* program) {
  int most = 0;
  for (int i = 0; i < program->kernel_count; ++i) {
    if (program->kernels[i].shared_bytes > most) most = program->kernels[i].shared_bytes;
  }
  return most;
}

/* Of `device`, or if that is null, of the usual card of the program's target. */
static cubist_status cbt_find_capacity(struct cbt_program* program, const struct cbt_device* device,
                                       struct cbt_capacity* capacity) {
  capacity->sm_count = device != NULL ? device->sm_count : program->usual_sm_count;
  for (int i = 0; i < program->kernel_count; ++i) {
    const struct cbt_kernel* kernel = &program->kernels[i];
    capacity->resident_clusters[i] = kernel->usual_clusters;
    if (device == NULL || !kernel->asks_residency) continue;
    pthread_mutex_lock(&cbt_mutex);
    const cubist_status status = cbt_load_outside_capture(program, device);
    capacity->resident_clusters[i] = kernel->resident_clusters[cbt_slot(device)];
    pthread_mutex_unlock(&cbt_mutex);
    CBT_TRY(status);
  }
  return CUBIST_OK;
}

/* Finds the first program that suits the device, fits in it and takes the arguments. If all refuse
   them, the last one says why. With no device, it goes by the arguments alone. */
static cubist_status cbt_choose(const struct cbt_function* function,
                                const struct cbt_argument* arguments,
                                const struct cbt_device* device, void* workspace,
                                struct cbt_sizes* sizes, struct cbt_program** chosen) {
  const struct cbt_program* too_large = NULL;
  int refusals = 0;
  for (int i = 0; i < function->program_count; ++i) {
    struct cbt_program* program = function->programs[i];
    struct cbt_capacity capacity;
    if (device != NULL && !cbt_suits(program, device)) continue;
    const bool fits = device == NULL || cbt_shared_bytes(program) <= device->shared_bytes;
    CBT_TRY(cbt_find_capacity(program, fits ? device : NULL, &capacity));
    if (program->bind(arguments, &capacity, workspace, sizes) != CUBIST_OK) {
      ++refusals;
    } else if (fits) {
      *chosen = program;
      return CUBIST_OK;
    } else {
      too_large = program;
    }
  }
  if (device == NULL) return CUBIST_BAD_ARGUMENT;
  if (too_large != NULL) {
    return cbt_fail(CUBIST_NO_DEVICE,
                    "the GPU is an sm_%d with %d bytes of shared memory for a block, but the kernel "
                    "for sm_%d needs %d; add %d to the library's ARCHITECTURES",
                    device->capability, device->shared_bytes, too_large->capability,
                    cbt_shared_bytes(too_large), device->capability);
  }
  if (refusals > 1) {
    char last[sizeof cbt_message];
    strcpy(last, cbt_message);
    return cbt_fail(CUBIST_BAD_ARGUMENT, "none of the %d specialisations fits; of the last: %.900s",
                    refusals, last);
  }
  if (refusals > 0) return CUBIST_BAD_ARGUMENT;
  return cbt_fail(CUBIST_NO_DEVICE, "the GPU is an sm_%d, but these kernels were built for %s",
                  device->capability, function->architectures);
}

struct cbt_request {
  const struct cbt_argument* arguments;
  void* workspace;
  size_t workspace_bytes;
  cubist_stream stream;
  size_t* needed_bytes; /* if set, nothing is launched */
};

static cubist_status cbt_serve(const struct cbt_function* function,
                               const struct cbt_request* request, struct cbt_device* device) {
  struct cbt_sizes sizes;
  cbt_int* values = sizes.values;
  struct cbt_program* program = NULL;
  CBT_TRY(cbt_check_arguments(function->parameters, request->arguments, function->parameter_count));

  /* Bad arguments are refused alike with or without a GPU. */
  const cubist_status opened = cbt_open_device(device);
  char why_not_opened[sizeof cbt_message];
  if (opened != CUBIST_OK) strcpy(why_not_opened, cbt_message);
  CBT_TRY(cbt_choose(function, request->arguments, opened == CUBIST_OK ? device : NULL,
                     request->workspace, &sizes, &program));
  if (opened != CUBIST_OK) return cbt_fail(opened, "%s", why_not_opened);

  cbt_int needed = 0;
  for (int i = 0; i < program->scratch_count; ++i) {
    const struct cbt_scratch* scratch = &program->scratch[i];
    cbt_int end = 0;
    if (!cbt_evaluate(cbt_add, values[scratch->offset], values[scratch->bytes], &end)) {
      return cbt_fail(CUBIST_BAD_ARGUMENT, "the workspace would have 2^63 bytes or more");
    }
    if (end > needed) needed = end;
  }
  if (request->needed_bytes != NULL) {
    *request->needed_bytes = (size_t)needed;
    return CUBIST_OK;
  }
  const size_t given = request->workspace != NULL ? request->workspace_bytes : 0;
  if (needed > 0 && (given < (size_t)needed || (uintptr_t)request->workspace % 256 != 0)) {
    return cbt_fail(CUBIST_BAD_ARGUMENT,
                    "the workspace must have %lld bytes and start at a multiple of 256, but has %zu "
                    "and starts %d past one", needed, given, (int)((uintptr_t)request->workspace % 256));
  }
  CBT_TRY(cbt_check_workspace(function->parameters, request->arguments, function->parameter_count,
                              request->workspace, needed));
  return cbt_run(program, device, values, request->workspace, request->stream);
}

static cubist_status cbt_call(const struct cbt_function* function, struct cbt_request request) {
  struct cbt_device device = {0, 0, 0, 0, false};
  const cubist_status status = cbt_serve(function, &request, &device);
  void* popped = NULL;
  if (device.pushed_context) CBT_TRY(CBT_CALL(cuCtxPopCurrent_v2, &popped));
  if (status == CUBIST_OK) cbt_message[0] = '\0';
  return status;
}

static cubist_status cbt_measure(const struct cbt_function* function,
                                 const struct cbt_argument* arguments, size_t* bytes) {
  if (bytes == NULL) return cbt_fail(CUBIST_BAD_ARGUMENT, "the pointer for the answer is null");
  return cbt_call(function, (struct cbt_request){arguments, NULL, 0, NULL, bytes});
}
)c";
}

}  // namespace cubist::cuda
