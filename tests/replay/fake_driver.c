/* A libcuda that runs no kernel, for testing the host side without a GPU. Device memory is host memory.
   FAKE_MAJOR sets the compute capability; with FAKE_TRAP=n, each process loses its context at its n-th launch. */
#include <stdlib.h>
#include <string.h>

enum { MAJOR = 75, MINOR = 76, RESERVED_SHARED = 111, LAUNCH_FAILED = 719 };
static int launches;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int succeed(void) { return 0; }
static int name(char *text) { strcpy(text, "Fake GPU"); return 0; }
static int attribute(int *value, int which) {
  *value = which == MAJOR ? setting("FAKE_MAJOR", 9) : which == MINOR || which == RESERVED_SHARED ? 0 : 1 << 16;
  return 0;
}
static int zero(int *value) { *value = 0; return 0; }
static int allocate(void **address, size_t size) { *address = calloc(size, 1); return 0; }
static int handle(void **address) { return allocate(address, 64); }
static int copy(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
static int fill(void *to, int byte, size_t size) { memset(to, byte, size); return 0; }
static int launch(void) { ++launches; return 0; }
static int synchronize(void) { return launches >= setting("FAKE_TRAP", 1 << 30) ? LAUNCH_FAILED : 0; }

static const struct { const char *prefix; void *function; } TABLE[] = {
    {"cuDeviceGetName", name}, {"cuDeviceGetAttribute", attribute}, {"cuFuncGetAttribute", zero},
    {"cuMemAlloc", allocate}, {"cuMemHostAlloc", allocate}, {"cuMemcpy", copy}, {"cuMemsetD8", fill},
    {"cuStreamCreate", handle}, {"cuModuleLoadData", handle}, {"cuModuleGet", handle},
    {"cuLaunchKernel", launch}, {"cuCtxSynchronize", synchronize}, {"", succeed},
};

int cuGetProcAddress_v2(const char *symbol, void **function) {
  int row = 0;
  while (strncmp(symbol, TABLE[row].prefix, strlen(TABLE[row].prefix))) ++row;
  *function = TABLE[row].function;
  return 0;
}
