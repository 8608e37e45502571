// Thin wrappers, one PTX instruction each unless a comment says otherwise.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEV static __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)

// Opaque descriptor that the host encodes; spec.toml says what is in it.
struct alignas(64) TensorMap { u64 opaque[16]; };

DEV u32 saddr(const void* p) { return (u32)__cvta_generic_to_shared(p); }

// ---- warps
DEV bool elect_one() {
  u32 yes;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(yes));
  return yes;
}

// ---- fences and flags
DEV void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Two instructions: publishes mbarrier.init to the cluster and to the async proxy. A barrier must follow.
DEV void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  asm volatile("fence.proxy.async;" ::: "memory");
}
DEV u32 load_relaxed(const u32* p) {
  u32 v;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(__cvta_generic_to_global(p)) : "memory");
  return v;
}
DEV void store_relaxed(u32* p, u32 v) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(__cvta_generic_to_global(p)), "r"(v) : "memory");
}

// ---- mbarriers (release and acquire at CTA scope, the default)
DEV void mbar_init(u64* b, u32 count) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(saddr(b)), "r"(count) : "memory"); }
DEV void mbar_arrive(u64* b) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(saddr(b)) : "memory"); }
DEV void mbar_arrive_expect(u64* b, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(saddr(b)), "r"(bytes) : "memory");
}
// Spins until the phase of that parity has completed.
DEV void mbar_wait(u64* b, u32 parity) {
  u32 done;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(saddr(b)), "r"(parity) : "memory");
  } while (!done);
}

// ---- bulk copies
DEV void bulk_load(void* dst, const void* src, u32 bytes, u64* b) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(saddr(dst)), "l"(__cvta_generic_to_global(src)), "r"(bytes), "r"(saddr(b)) : "memory");
}

// ---- tensor copies, two dimensions; x is the innermost
#define MAP_PARAM const __grid_constant__ TensorMap
DEV void tensor_load(void* dst, const TensorMap* map, u32 x, u32 y, u64* b) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(saddr(dst)), "l"(map), "r"(x), "r"(y), "r"(saddr(b)) : "memory");
}

// ---- clusters
#define CLUSTER_KERNEL(threads, ctas) extern "C" __global__ void __launch_bounds__(threads) __cluster_dims__(ctas, 1, 1)
DEV u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
// Two instructions: a release and an acquire at cluster scope.
DEV void cluster_sync() {
  asm volatile("barrier.cluster.arrive.release;" ::: "memory");
  asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
}
DEV u32 peer_addr(const void* p, u32 rank) {
  u32 a;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(a) : "r"(saddr(p)), "r"(rank));
  return a;
}
// Also maps the address to the CTA of that rank.
DEV u32 peer_load(const u32* p, u32 rank) {
  u32 v;
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(v) : "r"(peer_addr(p, rank)) : "memory");
  return v;
}

// ---- wgmma
// No instruction: describes a K-major operand of 128-byte rows under the 128-byte swizzle.
DEV u64 wgmma_desc(const void* p) { return (saddr(p) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }
DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
// d += a * b, with 64 rows of a, 8 rows of b and 32 bytes of each row.
DEV void wgmma_u8(u32 (&d)[4], u64 a, u64 b) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, 1, 0; wgmma.mma_async.sync.aligned.m64n8k32.s32.u8.u8 {%0, %1, %2, %3}, %4, %5, p; }"
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "l"(a), "l"(b) : "memory");
}
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEV void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// ---- rings that span a cluster
DEV void peer_arrive(u64* b, u32 rank) {
  asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(peer_addr(b, rank)) : "memory");
}
// Spins as mbar_wait does, but also acquires what peers have released.
DEV void cluster_mbar_wait(u64* b, u32 parity) {
  u32 done;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(saddr(b)), "r"(parity) : "memory");
  } while (!done);
}
// Writes the same offset, and completes on the same barrier, in each CTA of the mask.
DEV void multicast_load(void* dst, const void* src, u32 bytes, u64* b, u16 mask) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
               ::"r"(saddr(dst)), "l"(__cvta_generic_to_global(src)), "r"(bytes), "r"(saddr(b)), "h"(mask) : "memory");
}
// Three instructions: returns when the source may be written again.
DEV void bulk_store(void* dst, const void* src, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               ::"l"(__cvta_generic_to_global(dst)), "r"(saddr(src)), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
