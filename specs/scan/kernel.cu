// Single-pass prefix sum with decoupled look-back, one warp and 32 values per CTA.
// Like every scan of this kind, it relies on CTAs of lower index making progress.
#include "../ptx.cuh"

enum : u32 { NOTHING, OWN_SUM, PREFIX };  // what a CTA has published so far

DEV void publish_fence() {
#ifndef BUG
  __threadfence();
#endif
}

KERNEL(32) scan(const u32* in, u32* out, u32* status, u32* own_sum, u32* prefix) {
  const u32 lane = threadIdx.x, tile = blockIdx.x;

  u32 x = in[tile * 32 + lane];
  for (u32 d = 1; d < 32; d *= 2) {
    const u32 below = __shfl_up_sync(~0u, x, d);
    if (lane >= d) x += below;
  }

  u32 carry = 0;
  if (lane == 31) {
    own_sum[tile] = x;
    publish_fence();
    store_relaxed(&status[tile], OWN_SUM);

    for (int back = (int)tile - 1; back >= 0; --back) {
      u32 seen;
      do seen = load_relaxed(&status[back]);
      while (seen == NOTHING);
      publish_fence();
      if (seen == PREFIX) {
        carry += prefix[back];
        break;
      }
      carry += own_sum[back];
    }

    prefix[tile] = carry + x;
    publish_fence();
    store_relaxed(&status[tile], PREFIX);
  }
  out[tile * 32 + lane] = x + __shfl_sync(~0u, carry, 31);
}
