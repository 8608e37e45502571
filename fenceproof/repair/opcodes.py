"""Families of instructions, as patterns for `re.match` on an opcode."""

import re


def _any(*patterns: re.Pattern[str]) -> re.Pattern[str]:
    return re.compile("|".join(pattern.pattern for pattern in patterns))


SCOPES = ("cta", "cluster", "gpu", "sys")

CTA_BARRIER = re.compile(r"bar(rier)?(\.cta)?\.(sync|arrive|red)")
CTA_SYNC = re.compile(r"bar(rier)?(\.cta)?\.sync")
WARP_BARRIER = re.compile(r"bar\.warp\.sync")
CLUSTER_BARRIER = re.compile(r"barrier\.cluster\.")
CLUSTER_ARRIVE = re.compile(r"barrier\.cluster\.arrive")
CLUSTER_WAIT = re.compile(r"barrier\.cluster\.wait")
BARRIER = _any(CTA_BARRIER, WARP_BARRIER, CLUSTER_BARRIER)

MEMORY_FENCE = re.compile(r"membar\.(cta|gl|sys)|fence(\.(sc|acq_rel|acquire|release))?\.(cta|cluster|gpu|sys)")
SCOPED_FENCE = _any(MEMORY_FENCE, re.compile(r"fence\.proxy\.tensormap"))
ASYNC_FENCE = re.compile(r"fence\.proxy\.async(\.global|\.shared::\w+)?$")
FENCE = re.compile(r"fence\.|membar\.|tcgen05\.fence")

INIT = re.compile(r"mbarrier\.init")
INVALIDATE = re.compile(r"mbarrier\.inval")
ARRIVE = re.compile(r"mbarrier\.arrive")
EXPECT = re.compile(r"mbarrier\..*expect_tx")
PHASE_WAIT = re.compile(r"mbarrier\.(try|test)_wait")
GROUP_WAIT = re.compile(r"(cp\.async(\.bulk)?|wgmma)\.wait_group")
OTHER_WAIT = re.compile(r"cp\.async\.wait_all|tcgen05\.wait")

STRONG_READ = re.compile(r"atom\.|ld\..*(relaxed|acquire|volatile)")
STRONG_WRITE = re.compile(r"atom\.|red\.(?!async)|st\..*(relaxed|release|volatile)")
STRONG = _any(STRONG_READ, STRONG_WRITE)
POLL = _any(PHASE_WAIT, STRONG_READ)
PLAIN_ACCESS = re.compile(r"(ld|st|atom|red|ldmatrix|stmatrix)\.")

SMALL_COPY = re.compile(r"cp\.async\.c[ag]\.")
GENERIC_ACCESS = _any(PLAIN_ACCESS, SMALL_COPY)
BULK_COPY = re.compile(r"cp\.(reduce\.)?async\.bulk\.(?!commit|wait|prefetch)")
BULK_STORE = re.compile(rf"{BULK_COPY.pattern}.*bulk_group")
TENSOR_COPY = re.compile(r"cp\.(reduce\.)?async\.bulk\.tensor")
WGMMA = re.compile(r"wgmma\.mma")
ONE_ISSUER = _any(BULK_COPY, re.compile(r"tcgen05\.(mma|cp)|clusterlaunchcontrol\.try_cancel"))
ASYNC_PROXY = _any(ONE_ISSUER, WGMMA)
MAP_WRITE = re.compile(r"tensormap\.(cp_fenceproxy|replace(?!.*shared))")

BRANCH = re.compile(r"bra\b|brx\.")
EXIT = re.compile(r"(ret|exit)\b")
# What lets another thread go on, and what makes this one wait.
SIGNAL = _any(BARRIER, ARRIVE, STRONG_WRITE)
SYNCHRONIZES = _any(SIGNAL, POLL)
