// Folds `chunks` chunks through a three-stage ring: warps 0 to 3 consume, warp 4 produces.
#include "../ptx.cuh"

constexpr u32 CONSUMERS = 128, STAGES = 3, WORDS = 256, ROWS = 16;

KERNEL(CONSUMERS + 32) fold(const u32* in, u32* out, int chunks) {
  __shared__ alignas(128) u32 ring[STAGES][WORDS];
  __shared__ u64 full[STAGES], empty[STAGES];
  const u32 t = threadIdx.x;

  if (t == 0) {
    for (u32 s = 0; s < STAGES; ++s) {
      mbar_init(&full[s], 1);
      mbar_init(&empty[s], CONSUMERS / 32);
    }
    fence_barrier_init();
  }
  __syncthreads();

  u32 stage = 0, parity = 0;
  if (t == CONSUMERS) {
    for (int i = 0; i < chunks; ++i) {
      mbar_wait(&empty[stage], parity ^ 1);
      mbar_arrive_expect(&full[stage], sizeof ring[0]);
      bulk_load(ring[stage], in + (i % ROWS) * WORDS, sizeof ring[0], &full[stage]);
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
  } else if (t < CONSUMERS) {
    u32 acc = 0;
    for (int i = 0; i < chunks; ++i) {
      mbar_wait(&full[stage], parity);
      acc = 3 * acc + ring[stage][t] + ring[stage][WORDS - 1 - t];
#ifndef BUG
      fence_async_shared();
#endif
      __syncwarp();
      if (elect_one()) mbar_arrive(&empty[stage]);
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    out[blockIdx.x * CONSUMERS + t] = acc;
  }
}
