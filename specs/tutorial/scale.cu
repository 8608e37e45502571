// Doubles tiles of 256 floats in shared memory, and writes each out with a bulk copy. It has two bugs.
#include <cuda/ptx>
namespace ptx = cuda::ptx;

__global__ void __launch_bounds__(256) scale(const float* in, float* out, int tiles) {
  __shared__ alignas(16) float tile[256];
  for (int i = 0; i < tiles; ++i) {
    tile[threadIdx.x] = 2 * in[i * 256 + threadIdx.x];
    __syncthreads();
    if (threadIdx.x == 0) {
      ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, out + i * 256, tile, sizeof tile);
      ptx::cp_async_bulk_commit_group();
    }
    __syncthreads();
  }
}
