"""A ring whose stage and parity come from a running count: `import counted_ring`."""

from kernels import PROXY_FENCE, lines, repeat, set_up, thread, when


class Ring:
    """Thread 32 fills the stages and warp 0 reads them. Each finds its stage and parity from a running count, %r10."""

    def __init__(self, depth):
        self.depth = depth
        barriers = [
            f"mbarrier.init.shared.b64 [%data+{4096 + 16 * i + 8 * empty}], {32 if empty else 1};"
            for i in range(depth)
            for empty in (0, 1)
        ]
        self.start = lines("mov.u32 %r10, 0;", thread(0, *barriers), set_up(1))

    def step(self, label, parity, own, *body):
        place = f"rem.u32 %r1, %r10, {self.depth}; div.u32 %r2, %r10, {self.depth};"
        place += f"add.u32 %r2, %r2, {parity}; and.b32 %r2, %r2, 1;"
        addresses = "mad.lo.u32 %r3, %r1, 128, %data; mad.lo.u32 %r4, %r1, 16, %data;"
        wait = f"{label}: mbarrier.try_wait.parity.shared.b64 %p1, [%r4+{own}], %r2; @!%p1 bra {label};"
        return lines(place, addresses, wait, *body, "add.u32 %r10, %r10, 1;")

    def kernel(self, filling, reading, fence=PROXY_FENCE):
        copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%r3], [%buffer], 128, [%r4+4096];"
        fill = self.step("empty", 1, 4104, "mbarrier.arrive.expect_tx.shared.b64 _, [%r4+4096], 128;", copy)
        use = "mad.lo.u32 %r5, %tid_, 4, %r3; ld.shared.u32 %y, [%r5]; st.shared.u32 [%mine+2048], %y;"
        read = self.step("full", 0, 4096, use, fence, "mbarrier.arrive.shared.b64 _, [%r4+4104];")
        return lines(self.start, thread(32, filling(fill)), when("%tid_", "lt", 32, reading(read)))


def times(count):
    return lambda step: repeat(count, step)


def tiles(count, inner):
    return lambda step: repeat(count, repeat(inner, step, counter="%j"))
