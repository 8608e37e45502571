// Clusters of two CTAs take tiles in turn. Warp 2 of each CTA loads half of every stage for both, warps 0 and 1 fold
// `chunks` stages into a tile, and warp 3 stores finished tiles from a second ring.
#include "../ptx.cuh"

constexpr u32 CONSUMERS = 64, CTAS = 2, STAGES = 3, SLOTS = 2, WORDS = 128, HALF = WORDS / CTAS;

template <u32 DEPTH> struct Cursor {
  u32 index = 0, parity = 0;
  __device__ void advance() { if (++index == DEPTH) index = 0, parity ^= 1; }
};

CLUSTER_KERNEL(CONSUMERS + 64, CTAS) fold_tiles(const u32* in, u32* out, int tiles, int chunks) {
  __shared__ alignas(128) u32 ring[STAGES][WORDS], results[SLOTS][CONSUMERS];
  __shared__ u64 full[STAGES], empty[STAGES], ready[SLOTS], stored[SLOTS];
  const u32 t = threadIdx.x, rank = cluster_rank();
  const int first = blockIdx.x / CTAS, step = gridDim.x / CTAS;

  if (t == 0) {
    for (u32 s = 0; s < STAGES; ++s) mbar_init(&full[s], 1), mbar_init(&empty[s], CTAS * CONSUMERS / 32);
    for (u32 s = 0; s < SLOTS; ++s) mbar_init(&ready[s], CONSUMERS), mbar_init(&stored[s], 1);
    fence_barrier_init();
  }
  cluster_sync();

  Cursor<STAGES> stage;
  Cursor<SLOTS> slot;
  if (t == CONSUMERS) {
    for (int tile = first; tile < tiles; tile += step) {
#ifdef BUG
      stage.index = 0;
#endif
#pragma unroll 1
      for (int i = 0; i < chunks; ++i, stage.advance()) {
        cluster_mbar_wait(&empty[stage.index], stage.parity ^ 1);
        mbar_arrive_expect(&full[stage.index], sizeof ring[0]);
        const u32* half = in + ((u64)tile * chunks + i) * WORDS + rank * HALF;
        multicast_load(&ring[stage.index][rank * HALF], half, HALF * sizeof(u32), &full[stage.index], 0b11);
      }
    }
  } else if (t < CONSUMERS) {
    for (int tile = first; tile < tiles; tile += step, slot.advance()) {
      u32 acc = rank;
#pragma unroll 1
      for (int i = 0; i < chunks; ++i, stage.advance()) {
        mbar_wait(&full[stage.index], stage.parity);
        acc = 3 * acc + ring[stage.index][t] + ring[stage.index][WORDS - 1 - t];
        fence_async_shared();
        __syncwarp();
        if (t % 32 < CTAS) peer_arrive(&empty[stage.index], t % 32);
      }
      mbar_wait(&stored[slot.index], slot.parity ^ 1);
      results[slot.index][t] = acc;
      fence_async_shared();
      mbar_arrive(&ready[slot.index]);
    }
  } else if (t == CONSUMERS + 32) {
    for (int tile = first; tile < tiles; tile += step, slot.advance()) {
      mbar_wait(&ready[slot.index], slot.parity);
      bulk_store(out + ((u64)tile * CTAS + rank) * CONSUMERS, results[slot.index], sizeof results[0]);
      mbar_arrive(&stored[slot.index]);
    }
  }
  cluster_sync();
}
