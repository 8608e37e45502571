// The program behind trace.tar.xz, which is its folder of FENCEPROOF_TRACE on an H200.
//   nvcc -arch=sm_90a -lineinfo -c program.cu
//   nvcc -gencode arch=compute_90,code=sm_90 -DMACHINE_CODE -c program.cu -o bare.o
//   nvcc -arch=sm_90a program.o bare.o -o program
//   fenceproof run -- sh -c './program && tar -cJf trace.tar.xz -C $FENCEPROOF_TRACE --exclude=*.so .'
#include <cuda.h>
#include <cuda_runtime.h>

#ifdef MACHINE_CODE
__global__ void bare(int* out) { out[threadIdx.x] = 1; }
void launch_bare(int* out) { bare<<<1, 32>>>(out); }
#else
void launch_bare(int* out);

// Right only if dynamic shared memory holds `count` words.
__global__ void reverse(int* out, const int* in, int count) {
  extern __shared__ int words[];
  for (int i = threadIdx.x; i < count; i += blockDim.x) words[i] = in[blockIdx.x * count + i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) out[blockIdx.x * count + i] = words[count - 1 - i];
}

// Right only for one warp.
__global__ void rotate(int* out) {
  __shared__ int words[64];
  words[threadIdx.x] = out[threadIdx.x];
  __syncwarp();
  out[threadIdx.x] = words[(threadIdx.x + 1) % blockDim.x];
}

// In bounds only for the indices that real data hold.
__global__ void gather(int* out, const int* table, const int* indices) {
  __shared__ int words[64];
  words[threadIdx.x] = table[indices[threadIdx.x]];
  __syncthreads();
  out[threadIdx.x] = words[63 - threadIdx.x];
}

// Free of races only for the indices that real data hold.
__global__ void scatter(int* out, const int* indices) { out[indices[threadIdx.x]] = threadIdx.x; }

// Reads before its pointer, which is right where that is within an allocation.
__global__ void shift(int* out, const int* in) { out[threadIdx.x] = in[int(threadIdx.x) - 1]; }

// Right only for a buffer that is large enough.
__global__ void clear(int* out) { out[threadIdx.x] = 0; }

struct Tiles {
  CUtensorMap map;
  int* out;
  int row;
  float unused;
};

__global__ void tile(const __grid_constant__ Tiles tiles) {
  __shared__ alignas(128) int words[4 * 32];
  __shared__ unsigned long long full;
  unsigned barrier = __cvta_generic_to_shared(&full), target = __cvta_generic_to_shared(words), done = 0;
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(barrier) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 512;" ::"r"(barrier) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2}], [%3];"
                 ::"r"(target), "l"(&tiles.map), "r"(tiles.row), "r"(barrier) : "memory");
  }
  __syncthreads();
  while (!done)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier) : "memory");
  tiles.out[blockIdx.x * 128 + threadIdx.x] = words[threadIdx.x];
}

int main() {
  int *out, *in, *indices, *small;
  cudaMalloc(&out, 4096), cudaMalloc(&in, 4096), cudaMalloc(&indices, 256), cudaMemset(indices, 0, 256);
  cudaMalloc(&small, 256);
  int order[1024];
  for (int i = 0; i < 1024; i++) order[i] = 1023 - i;
  cudaMemcpy(in, order, sizeof order, cudaMemcpyHostToDevice);
  for (int repeat = 0; repeat < 3; repeat++)
    for (int rows = 1; rows <= 5; rows++) reverse<<<rows, 64, 512>>>(out, in, 128);
  rotate<<<1, 32>>>(out);
  rotate<<<1, 64>>>(out);
  gather<<<1, 64>>>(out, in, indices);
  scatter<<<1, 64>>>(out, in);
  shift<<<1, 64>>>(out, in + 64);
  clear<<<1, 65>>>(out);
  clear<<<1, 65>>>(small);
  launch_bare(out);

  Tiles tiles = {{}, out, 4, 0.5f};
  cuuint64_t shape[] = {32, 32}, strides[] = {128};
  cuuint32_t box[] = {32, 4}, steps[] = {1, 1};
  decltype(cuTensorMapEncodeTiled)* encode;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, cudaEnableDefault);
  encode(&tiles.map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, in, shape, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
         CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  cudaLaunchConfig_t config = {4, 128, 0, nullptr, &cluster, 1};
  cudaLaunchKernelEx(&config, tile, tiles);
  return cudaDeviceSynchronize();
}
#endif
