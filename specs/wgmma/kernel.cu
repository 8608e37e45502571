// A 64 x 8 product of byte matrices over `steps` slices of K: warps 0 to 3 multiply, warp 4 loads.
#include "../ptx.cuh"

constexpr u32 CONSUMERS = 128, STAGES = 2, M = 64, N = 8, K = 128, SLICES = 16;

KERNEL(CONSUMERS + 32) product(MAP_PARAM map_a, MAP_PARAM map_b, u32* out, u32 steps) {
  __shared__ alignas(1024) u8 a[STAGES][M * K];
  __shared__ alignas(1024) u8 b[STAGES][N * K];
  __shared__ u64 full[STAGES], empty[STAGES];
  const u32 t = threadIdx.x;

  if (t == 0) {
    for (u32 s = 0; s < STAGES; ++s) {
      mbar_init(&full[s], 1);
      mbar_init(&empty[s], CONSUMERS);
    }
    fence_barrier_init();
  }
  __syncthreads();

  u32 stage = 0, parity = 0;
  if (t == CONSUMERS) {
#pragma unroll 1
    for (u32 i = 0; i < steps; ++i) {
      mbar_wait(&empty[stage], parity ^ 1);
      mbar_arrive_expect(&full[stage], sizeof a[0] + sizeof b[0]);
      tensor_load(a[stage], &map_a, i % SLICES * K, blockIdx.x * M, &full[stage]);
      tensor_load(b[stage], &map_b, i % SLICES * K, 0, &full[stage]);
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
  } else if (t < CONSUMERS) {
    u32 d[4] = {};
#pragma unroll 1
    for (u32 i = 0; i < steps; ++i) {
      mbar_wait(&full[stage], parity);
      __syncwarp();
      wgmma_fence();
      for (u32 k = 0; k < K; k += 32) wgmma_u8(d, wgmma_desc(a[stage] + k), wgmma_desc(b[stage] + k));
      wgmma_commit();
#ifdef BUG
      mbar_arrive(&empty[stage]);
      wgmma_wait<0>();
#else
      wgmma_wait<0>();
      mbar_arrive(&empty[stage]);
#endif
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    for (u32 r = 0; r < 4; ++r) out[(blockIdx.x * 4 + r) * CONSUMERS + t] = d[r];
  }
}
