// Rank 0 fetches a row of weights, and both CTAs of the cluster read it from there.
#include "../ptx.cuh"

constexpr u32 THREADS = 64;

CLUSTER_KERNEL(THREADS, 2) weigh(const u32* in, const u32* weights, u32* out) {
  __shared__ u32 row[THREADS];
  const u32 t = threadIdx.x, base = blockIdx.x * THREADS;

  if (cluster_rank() == 0) row[t] = weights[t];
  cluster_sync();

  out[base + t] = in[base + t] * peer_load(&row[t], 0);
#ifndef BUG
  cluster_sync();
#endif
}
