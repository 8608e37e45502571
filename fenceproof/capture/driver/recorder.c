/* The driver loads this into each process that uses CUDA (CUDA_INJECTION64_PATH), so the program need not be Python.
   It writes what CUPTI's callbacks show as lines of JSON, which trace.py reads, and it decides nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <search.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <cupti.h>

enum { MOST_OF_A_SHAPE = 500, MOST_PARAMETERS = 8192, BUFFER_ALIGNMENT = 256 };
enum { FATBIN = 0xBA55ED50, FATBIN_WRAPPER = 0x466243B1 };
#define HASH(hash, value) mix(hash, &(value), sizeof(value))

/* Not linked against the driver, so that a build needs none. */
#define DRIVER(X) \
  X(cuCtxGetDevice) X(cuDeviceGetAttribute) X(cuFuncGetName) X(cuKernelGetName) X(cuFuncGetParamInfo) \
  X(cuKernelGetParamInfo) X(cuPointerGetAttributes)
#define DECLARE(name) static __typeof__(name) *name##_;
#define LOAD(name) && (name##_ = dlsym(driver, #name))
DRIVER(DECLARE)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *trace;
static char *folder;
static uint64_t images;
static void *counts;

static uint64_t mix(uint64_t hash, const void *bytes, size_t size) {
  for (size_t i = 0; i < size; i++) hash = (hash ^ ((const uint8_t *)bytes)[i]) * 0x100000001B3;
  return hash;
}

static int compare(const void *a, const void *b) { return memcmp(a, b, sizeof(uint64_t)); }

/* A number for each hash, which starts at 0. */
static uint64_t *number_of(uint64_t hash) {
  uint64_t *entry = malloc(2 * sizeof *entry);
  entry[0] = hash, entry[1] = 0;
  uint64_t *found = *(uint64_t **)tsearch(entry, &counts, compare);
  if (found != entry) free(entry);
  return found + 1;
}

static uint64_t times_seen(uint64_t hash) { return ++*number_of(hash); }

static void hex(const void *bytes, size_t size) {
  fputc('"', trace);
  for (size_t i = 0; i < size; i++) fprintf(trace, "%02x", ((const uint8_t *)bytes)[i]);
  fputc('"', trace);
}

static void text(const char *key, const char *value) {
  fprintf(trace, ", \"%s\": ", key);
  hex(value, value ? strlen(value) : 0);
}

#define LIST(key, values, count)                                                                    \
  do {                                                                                              \
    fprintf(trace, ", \"%s\": [", key);                                                             \
    for (unsigned i = 0; i < (count); i++) fprintf(trace, "%s%lu", i ? ", " : "", (uint64_t)(values)[i]); \
    fputc(']', trace);                                                                              \
  } while (0)

static void begin(const char *event, const void *handle) {
  fprintf(trace, "{\"event\": \"%s\", \"handle\": %lu", event, (uint64_t)handle);
}

static void end(void) { fputs("}\n", trace), fflush(trace); }

static size_t image_size(const void *image) {
  const Elf64_Ehdr *elf = image;
  if (*(const uint32_t *)image == FATBIN) return ((const uint16_t *)image)[3] + ((const uint64_t *)image)[1];
  if (memcmp(image, ELFMAG, SELFMAG)) return strlen(image);
  size_t sections = elf->e_shoff + elf->e_shnum * elf->e_shentsize;
  size_t segments = elf->e_phoff + elf->e_phnum * elf->e_phentsize;
  return sections > segments ? sections : segments;
}

static void save(const void *handle, const void *image, size_t size) {
  char *path;
  if (asprintf(&path, "%s/%lu.bin", folder, ++images) < 0) return;
  FILE *file = fopen(path, "wb");
  if (file) fwrite(image, 1, size, file), fclose(file);
  free(path);
  begin("image", handle), fprintf(trace, ", \"number\": %lu", images);
  text("triton_cache", getenv("TRITON_CACHE_DIR")), end();
}

static void loaded(const void *handle, const void *image) {
  begin("new", handle), end();
  if (*(const uint32_t *)image == FATBIN_WRAPPER) {
    const struct { uint32_t magic, version; const void *fatbin, *const *linked; } *wrapper = image;
    /* With -rdc the PTX stays in the objects that were linked. */
    for (const void *const *part = wrapper->version == 2 ? wrapper->linked : NULL; part && *part; part++)
      save(handle, *part, image_size(*part));
    image = wrapper->fatbin;
  }
  save(handle, image, image_size(image));
}

static void loaded_file(const void *handle, const char *name) {
  char *path = realpath(name, NULL);
  images++;
  begin("new", handle), end();
  begin("file", handle), text("path", path), end();
  free(path);
}

static void derived(const void *handle, const void *parent) {
  uint64_t hash = HASH(HASH(HASH(1, images), handle), parent);
  if (times_seen(hash) == 1) begin("derived", handle), fprintf(trace, ", \"from\": %lu", (uint64_t)parent), end();
}

static int begin_map(const CUtensorMap *map, int type, int interleave, int swizzle) {
  if (times_seen(mix(2, map->opaque + 1, sizeof *map - 8)) > 1) return 0; /* all but its address */
  begin("map", NULL), fputs(", \"bytes\": ", trace), hex(map, sizeof *map);
  fprintf(trace, ", \"type\": %d, \"interleave\": %d, \"swizzle\": %d", type, interleave, swizzle);
  return 1;
}

typedef struct { uint64_t position, offset, before, after, address; } Pointer; /* with its allocation's bytes */

static int find_allocation(Pointer *pointer) {
  CUdeviceptr start = 0;
  size_t size = 0;
  CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  void *answers[] = {&start, &size};
  if (pointer->address >> 32 == 0 || cuPointerGetAttributes_(2, asked, answers, pointer->address) || !start) return 0;
  pointer->before = pointer->address - start, pointer->after = size - pointer->before;
  return 1;
}

/* Other buffers make another launch only if they differ in what a spec can say. */
static uint64_t likeness(const Pointer *pointers, int last) {
  int first = 0;
  while (pointers[first].address != pointers[last].address) first++;
  return ~(uint64_t)(2 * first + (pointers[last].address % BUFFER_ALIGNMENT == 0));
}

static int is_tighter(uint64_t launch, const Pointer *pointers, int count) {
  int answer = 0;
  for (int i = 0; i < count; i++) {
    uint64_t *least = number_of(HASH(launch, i));
    if (!*least || pointers[i].after < *least) *least = pointers[i].after, answer = 1;
  }
  return answer;
}

static void launched(CUfunction function, const unsigned grid[3], const unsigned block[3], unsigned shared,
                     const unsigned cluster[3], void **values, void **extra) {
  static const uint8_t *starts[MOST_PARAMETERS];
  static size_t sizes[MOST_PARAMETERS];
  static Pointer pointers[MOST_PARAMETERS];
  const char *name = NULL;
  const uint8_t *packed = NULL;
  int is_kernel = cuFuncGetName_(&name, function) != CUDA_SUCCESS, count = 0, held = 0, major = 0, minor = 0;
  if (is_kernel) cuKernelGetName_(&name, (CUkernel)function);
  for (; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2)
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) packed = extra[1];

  uint64_t shape = mix(mix(HASH(HASH(3, function), shared), block, 12), cluster, 12);
  uint64_t *kept = number_of(HASH(shape, images)); /* a load may give a freed handle to another kernel */
  uint64_t hash = mix(HASH(shape, images), grid, 12);
  if (*kept > MOST_OF_A_SHAPE) return;
  for (size_t offset; (values || packed) && count < MOST_PARAMETERS; count++) {
    if (is_kernel ? cuKernelGetParamInfo_((CUkernel)function, count, &offset, &sizes[count])
                  : cuFuncGetParamInfo_(function, count, &offset, &sizes[count]))
      break;
    starts[count] = values ? values[count] : packed + offset;
    for (size_t at = 0; at < sizes[count]; at += 8) {
      uint64_t word = 0;
      memcpy(&word, starts[count] + at, sizes[count] - at < 8 ? sizes[count] - at : 8);
      pointers[held] = (Pointer){count, at, .address = word};
      if (find_allocation(&pointers[held])) word = likeness(pointers, held++);
      hash = HASH(hash, word);
    }
  }
  int is_new = times_seen(hash) == 1;
  if (!is_tighter(hash, pointers, held) && !is_new) return;
  if (is_new && ++*kept > MOST_OF_A_SHAPE) return begin("dropped", function), text("name", name), end();

  CUdevice device = 0;
  cuCtxGetDevice_(&device);
  cuDeviceGetAttribute_(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  cuDeviceGetAttribute_(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  begin("launch", function), text("name", name);
  LIST("grid", grid, 3);
  LIST("block", block, 3);
  LIST("cluster", cluster, 3);
  fprintf(trace, ", \"shared\": %u, \"capability\": %d, \"parameters\": [", shared, 10 * major + minor);
  for (int i = 0; i < count; i++) fputs(i ? ", " : "", trace), hex(starts[i], sizes[i]);
  fputs("], \"pointers\": [", trace);
  for (const Pointer *p = pointers; p < pointers + held; p++)
    fprintf(trace, "%s[%lu, %lu, %lu, %lu]", p > pointers ? ", " : "", p->position, p->offset, p->before, p->after);
  fputc(']', trace), end();
}

static const unsigned NO_CLUSTER[3];
#define LAUNCHED(function, p, cluster, values, extra)                                                        \
  launched(function, (unsigned[]){(p)->gridDimX, (p)->gridDimY, (p)->gridDimZ},                              \
           (unsigned[]){(p)->blockDimX, (p)->blockDimY, (p)->blockDimZ}, (p)->sharedMemBytes, cluster, values, extra)
#define NODE(p) LAUNCHED((p)->func ? (p)->func : (CUfunction)(p)->kern, p, NO_CLUSTER, (p)->kernelParams, (p)->extra)

static void launched_with(const CUlaunchConfig *config, CUfunction function, void **values, void **extra) {
  const unsigned *cluster = NO_CLUSTER;
  for (unsigned i = 0; i < config->numAttrs; i++)
    if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = &config->attrs[i].value.clusterDim.x;
  LAUNCHED(function, config, cluster, values, extra);
}

static void tiled(const cuTensorMapEncodeTiled_params *p) {
  if (!begin_map(p->tensorMap, p->tensorDataType, p->interleave, p->swizzle)) return;
  LIST("box", p->boxDim, p->tensorRank);
  LIST("steps", p->elementStrides, p->tensorRank);
  LIST("shape", p->globalDim, p->tensorRank);
  end();
}

static void im2col(const cuTensorMapEncodeIm2col_params *p) {
  if (!begin_map(p->tensorMap, p->tensorDataType, p->interleave, p->swizzle)) return;
  fprintf(trace, ", \"box\": [%u, %u], \"steps\": [1], \"shape\": []", p->channelsPerPixel, p->pixelsPerColumn), end();
}

/* Each call that is watched, and what is done with its arguments `p` once it has succeeded. */
#define CALLS(X)                                                                                \
  X(cuModuleLoad, loaded_file(*p->module, p->fname))                                            \
  X(cuModuleLoadData, loaded(*p->module, p->image))                                             \
  X(cuModuleLoadDataEx, loaded(*p->module, p->image))                                           \
  X(cuModuleLoadFatBinary, loaded(*p->module, p->fatCubin))                                     \
  X(cuLibraryLoadData, loaded(*p->library, p->code))                                            \
  X(cuLibraryLoadFromFile, loaded_file(*p->library, p->fileName))                               \
  X(cuLinkCreate_v2, (begin("new", *p->stateOut), end()))                                       \
  X(cuLinkAddData_v2, save(p->state, p->data, p->size))                                         \
  X(cuLinkComplete, (save(p->state, *p->cubinOut, image_size(*p->cubinOut)), begin("linked", p->state), end())) \
  X(cuModuleGetFunction, derived(*p->hfunc, p->hmod))                                           \
  X(cuLibraryGetKernel, derived(*p->pKernel, p->library))                                       \
  X(cuLibraryGetModule, derived(*p->pMod, p->library))                                          \
  X(cuKernelGetFunction, derived(*p->pFunc, p->kernel))                                         \
  X(cuTensorMapEncodeTiled, tiled(p))                                                           \
  X(cuTensorMapEncodeIm2col, im2col(p))                                                         \
  X(cuLaunchKernel, LAUNCHED(p->f, p, NO_CLUSTER, p->kernelParams, p->extra))                   \
  X(cuLaunchKernel_ptsz, LAUNCHED(p->f, p, NO_CLUSTER, p->kernelParams, p->extra))              \
  X(cuLaunchCooperativeKernel, LAUNCHED(p->f, p, NO_CLUSTER, p->kernelParams, NULL))            \
  X(cuLaunchCooperativeKernel_ptsz, LAUNCHED(p->f, p, NO_CLUSTER, p->kernelParams, NULL))       \
  X(cuLaunchKernelEx, launched_with(p->config, p->f, p->kernelParams, p->extra))                \
  X(cuLaunchKernelEx_ptsz, launched_with(p->config, p->f, p->kernelParams, p->extra))           \
  X(cuGraphAddKernelNode_v2, NODE(p->nodeParams))                                               \
  X(cuGraphKernelNodeSetParams_v2, NODE(p->nodeParams))                                         \
  X(cuGraphExecKernelNodeSetParams_v2, NODE(p->nodeParams))                                     \
  X(cuGraphAddNode, if (p->nodeParams->type == CU_GRAPH_NODE_TYPE_KERNEL) NODE(&p->nodeParams->kernel)) \
  X(cuGraphAddNode_v2, if (p->nodeParams->type == CU_GRAPH_NODE_TYPE_KERNEL) NODE(&p->nodeParams->kernel))
#define ENABLE(name, action) \
  status = status ? status : cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_##name);
#define CASE(name, action)                           \
  case CUPTI_DRIVER_TRACE_CBID_##name: {             \
    const name##_params *p = call->functionParams;   \
    action;                                          \
    break;                                           \
  }

static void on_call(void *unused, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data) {
  const CUpti_CallbackData *call = data;
  if (call->callbackSite != CUPTI_API_EXIT || *(CUresult *)call->functionReturnValue != CUDA_SUCCESS) return;
  pthread_mutex_lock(&lock);
  switch (id) { CALLS(CASE) }
  pthread_mutex_unlock(&lock);
}

int InitializeInjection(void) {
  const char *parent = getenv("FENCEPROOF_TRACE"), *fault = NULL;
  char *path;
  if (trace || !parent || asprintf(&folder, "%s/XXXXXX", parent) < 0 || !mkdtemp(folder)) return 1;
  if (asprintf(&path, "%s/trace.jsonl", folder) < 0 || !(trace = fopen(path, "we"))) return 1;
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver DRIVER(LOAD)) {
    CUpti_SubscriberHandle subscriber;
    CUptiResult status = cuptiSubscribe(&subscriber, on_call, NULL);
    CALLS(ENABLE)
    if (status) cuptiGetResultString(status, &fault);
  } else {
    fault = "the driver is older than CUDA 12.4";
  }
  if (fault) begin("fault", NULL), text("cause", fault), end();
  return 1;
}
