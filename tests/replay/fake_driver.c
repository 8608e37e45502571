/* A libcuda that runs no kernel, for testing the host side without a GPU. Device memory is host memory.
   FAKE_MAJOR sets the compute capability. FAKE_FAIL="CALL N ERROR" makes the N-th `load`, `launch` or `wait` of each
   process fail, and every later call too if the error is 700 or more; with FAKE_ONCE=FILE, only in the first process.
   FAKE_NO_CUBIN refuses cubins, and FAKE_NO_PTX refuses PTX. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAJOR = 75, MINOR = 76, RESERVED_SHARED = 111, DYNAMIC_SHARED = 8, MOST_SHARED = 1 << 16 };
enum { INVALID_VALUE = 1, NO_BINARY = 209, INVALID_PTX = 218, STICKY = 700 };
static int sticky, seen;

static int status(const char *call) {
  char name[16], *plan = getenv("FAKE_FAIL"), *once = getenv("FAKE_ONCE");
  int nth, error;
  if (sticky || !plan || sscanf(plan, "%15s %d %d", name, &nth, &error) != 3) return sticky;
  if (strcmp(name, call) || ++seen != nth || (once && !access(once, F_OK))) return 0;
  if (once) fclose(fopen(once, "w"));
  sticky = error >= STICKY ? error : 0;
  return error;
}

static int succeed(void) { return sticky; }
static int name(char *text) { strcpy(text, "Fake GPU"); return 0; }
static int attribute(int *value, int which) {
  int major = getenv("FAKE_MAJOR") ? atoi(getenv("FAKE_MAJOR")) : 9;
  *value = which == MAJOR ? major : which == MINOR || which == RESERVED_SHARED ? 0 : MOST_SHARED;
  return 0;
}
static int zero(int *value) { *value = 0; return 0; }
static int set(void *f, int which, int value) { return which == DYNAMIC_SHARED && value > MOST_SHARED; }
static int allocate(void **address, size_t size) { *address = calloc(size, 1); return 0; }
static int handle(void **address) { return allocate(address, 1 << 16); }
static int copy(void *to, void *from, size_t size) { memcpy(to, from, size); return sticky; }
static int fill(void *to, int byte, size_t size) { memset(to, byte, size); return sticky; }
static int launch(void) { return status("launch"); }
static int synchronize(void) { return status("wait"); }
static int load_cubin(void **module) { return handle(module), getenv("FAKE_NO_CUBIN") ? NO_BINARY : status("load"); }
static int load_ptx(void **module, char *text, unsigned count, int *options, char **values) {
  if (!getenv("FAKE_NO_PTX") || strstr(text, "compare")) return handle(module), status("load");
  strcpy(values[0], "line 9; error : too new");
  return INVALID_PTX;
}
static int encode(void *map, int type, unsigned rank, void *data, uint64_t *shape, uint64_t *strides, unsigned *box) {
  for (unsigned axis = 0; axis < rank; ++axis)
    if (box[axis] > 256 || (axis && strides[axis - 1] % 16)) return INVALID_VALUE;
  return 0;
}

static const struct { const char *prefix; void *function; } TABLE[] = {
    {"cuDeviceGetName", name}, {"cuDeviceGetAttribute", attribute}, {"cuFuncGetAttribute", zero},
    {"cuFuncSetAttribute", set}, {"cuMemAlloc", allocate}, {"cuMemHostAlloc", allocate}, {"cuMemcpy", copy},
    {"cuMemsetD8", fill}, {"cuStreamCreate", handle}, {"cuModuleLoadDataEx", load_ptx},
    {"cuModuleLoadData", load_cubin}, {"cuModuleGet", handle}, {"cuLaunchKernel", launch},
    {"cuCtxSynchronize", synchronize}, {"cuTensorMapEncodeTiled", encode}, {"", succeed},
};

int cuGetProcAddress_v2(const char *symbol, void **function) {
  int row = 0;
  while (strncmp(symbol, TABLE[row].prefix, strlen(TABLE[row].prefix))) ++row;
  *function = TABLE[row].function;
  return 0;
}
