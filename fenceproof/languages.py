"""The languages that compile to PTX, and what an author writes in each for a fence, wait or barrier."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fenceproof.errors import InputError
from fenceproof.ptx.syntax import Function, Instruction, Module
from fenceproof.ptx.text import read_text
from fenceproof.results import Finding, KernelResult

_MAX_SOURCE_BYTES = 16 << 20
_ON_CHIP = re.compile(r".*shared|mbarrier|wgmma|tcgen05|ldmatrix|stmatrix")
_ALIGNED = re.compile(r"(\.sync)?\.aligned")


@dataclass(frozen=True, slots=True)
class Language:
    name: str
    calls: Mapping[str, str] = field(default_factory=dict)  # by a pattern for the instruction; `\1` is its group
    ordering: str = ""  # the arguments of an atomic operation, with `{order}` and `{scope}`
    is_automatic: bool = False  # its compiler places the synchronization that an author has no call for

    def call(self, instruction: str) -> str | None:
        """For one instruction, without its guard and its semicolon."""
        text = _ALIGNED.sub("", instruction)
        matches = ((re.fullmatch(pattern, text), call) for pattern, call in self.calls.items())
        return next((found.expand(call) for found, call in matches if found), None)

    def at(self, sites: Iterable[Instruction]) -> Language:
        """For a fault at these instructions. Triton's authors never see shared memory, so no call of theirs helps."""
        is_hidden = self is TRITON and any(_ON_CHIP.match(site.opcode) for site in sites)
        return replace(self, calls={}, ordering="") if is_hidden else self


_SYNC = r"bar(?:rier)?(?:\.cta)?\.sync"
_WARP_SYNC = r"bar\.warp\.sync -1"
_SHARED_FENCE = r"fence\.proxy\.async\.shared::cta"
_CLUSTER_SYNC = r"barrier\.cluster\.arrive; barrier\.cluster\.wait"
_INIT_FENCE = r"fence\.mbarrier_init\.release\.cluster"
_KEYWORDS = 'sem="{order}", scope="{scope}"'

CUDA = Language(
    "CUDA C++",
    {
        rf"{_SYNC} 0": "__syncthreads();",
        _WARP_SYNC: "__syncwarp();",
        r"fence\.sc\.cta": "__threadfence_block();",
        r"fence\.sc\.gpu": "__threadfence();",
        r"fence\.sc\.sys": "__threadfence_system();",
        _CLUSTER_SYNC: "cooperative_groups::this_cluster().sync();",
    },
)
TRITON = Language(
    "Triton",
    {rf"{_SYNC} 0|{_WARP_SYNC}": "tl.debug_barrier()", r"griddepcontrol\.wait": "tl.extra.cuda.gdc_wait()"},
    _KEYWORDS,
    is_automatic=True,
)
GLUON = Language(
    "Gluon",
    {
        rf"{_SYNC} \d+(?:, \d+)?|{_WARP_SYNC}": "gl.barrier()",  # of the partition that runs it
        _SHARED_FENCE: "hopper.fence_async_shared()",
        r"fence\.proxy\.async\.shared::cluster": "hopper.fence_async_shared(cluster=True)",
        _CLUSTER_SYNC: "hopper.cluster.barrier()",
        r"cp\.async\.commit_group": "ampere.async_copy.commit_group()",
        r"cp\.async\.wait_group (\w+)": r"ampere.async_copy.wait_group(\1)",
        r"cp\.async\.bulk\.wait_group\.read (\w+)": r"hopper.tma.store_wait(\1)",
        r"cp\.async\.bulk\.wait_group (\w+)": r"hopper.tma.store_wait(\1, read_only=False)",
        r"wgmma\.wait_group (\w+)": r"acc = hopper.warpgroup_mma_wait(\1, deps=[acc])",
    },
    _KEYWORDS,
    is_automatic=True,
)
CUTE = Language(
    "CuTe DSL",
    {
        rf"{_SYNC} 0": "cute.arch.sync_threads()",
        rf"{_SYNC} (\d+), (\d+)": r"cute.arch.barrier(barrier_id=\1, number_of_threads=\2)",
        _WARP_SYNC: "cute.arch.sync_warp()",
        r"fence\.proxy\.(async|async\.global)": r'cute.arch.fence_proxy("\1")',
        r"fence\.proxy\.async\.shared::(\w+)": r'cute.arch.fence_proxy("async.shared", space="\1")',
        r"fence\.acq_rel\.(\w+)": r"cute.arch.fence_acq_rel_\1()",
        _INIT_FENCE: "cute.arch.mbarrier_init_fence()",
        r"barrier\.cluster\.(arrive|wait)": r"cute.arch.cluster_\1()",
        r"cp\.async\.commit_group": "cute.arch.cp_async_commit_group()",
        r"cp\.async\.wait_group (\w+)": r"cute.arch.cp_async_wait_group(\1)",
        r"cp\.async\.bulk\.commit_group": "cute.arch.cp_async_bulk_commit_group()",
        r"cp\.async\.bulk\.wait_group\.read (\w+)": r"cute.arch.cp_async_bulk_wait_group(\1, read=True)",
        r"cp\.async\.bulk\.wait_group (\w+)": r"cute.arch.cp_async_bulk_wait_group(\1)",
        r"wgmma\.(fence|commit_group)": r"cute.nvgpu.warpgroup.\1()",
        r"wgmma\.wait_group (\w+)": r"cute.nvgpu.warpgroup.wait_group(\1)",
        r"tcgen05\.wait::ld": "cute.arch.fence_view_async_tmem_load()",
        r"tcgen05\.wait::st": "cute.arch.fence_view_async_tmem_store()",
        r"griddepcontrol\.wait": "cute.arch.griddepcontrol_wait()",
    },
    _KEYWORDS,
)
TILELANG = Language(
    "TileLang",
    {
        rf"{_SYNC} 0": "T.sync_threads()",
        rf"{_SYNC} (\d+), (\d+)": r"T.sync_threads(\1, \2)",
        _WARP_SYNC: "T.sync_warp()",
        _SHARED_FENCE: "T.fence_proxy_async()",
        r"barrier\.cluster\.(arrive|wait)": r"T.cluster_\1()",
        r"cp\.async\.commit_group": "T.ptx_commit_group()",
        r"cp\.async\.wait_group (\w+)": r"T.ptx_wait_group(\1)",
        r"cp\.async\.bulk\.commit_group": "T.tma_store_arrive()",
        r"cp\.async\.bulk\.wait_group\.read (\w+)": r"T.tma_store_wait(\1)",
        r"cp\.async\.bulk\.wait_group (\w+)": r"T.tma_store_wait(\1, read=False)",
        r"wgmma\.fence": "T.warpgroup_arrive()",
        r"wgmma\.commit_group": "T.warpgroup_commit_batch()",
        r"wgmma\.wait_group (\w+)": r"T.warpgroup_wait(\1)",
        r"tcgen05\.fence::(\w+)": r"T.tcgen05_\1()",
        r"griddepcontrol\.wait": "T.pdl_sync()",
    },
    'memory_order="{order}"',
    is_automatic=True,
)
OTHER_PYTHON = Language("its language")


def language_of(ptx: str, kernel: Function) -> Language:
    """By the marks that each compiler leaves in a module."""
    sources = (instruction.source for instruction in kernel.instructions if instruction.source)
    outermost = next(((source, *source.inlined_at)[-1].file for source in sources), "")
    is_python = outermost.endswith(".py")
    if "tl_templates/" in ptx or " buf_dyn_shmem[" in ptx:
        return TILELANG
    if "Generated by LLVM NVPTX" in ptx[:200] and (is_python or " global_smem[" in ptx):
        return GLUON if is_python and _is_gluon(Path(outermost), kernel.name) else TRITON
    if kernel.name.startswith("kernel_cutlass_") or " __dynamic_shmem__0[" in ptx:
        return CUTE
    return OTHER_PYTHON if is_python else CUDA


def _is_gluon(source: Path, kernel: str) -> bool:
    """Its PTX is like Triton's, so only the source can tell, or else that file's name."""
    with suppress(InputError, OSError, ValueError):
        text = read_text(source, _MAX_SOURCE_BYTES) if source.is_file() else ""
        if found := re.search(rf"(\w+)\.jit\b(?:(?!\bdef\b)[^@]){{0,2000}}def {re.escape(kernel)}\b", text):
            return found[1] == "gluon"
    return "gluon" in source.as_posix()


def in_its_language(result: KernelResult, module: Module, kernel: Function) -> KernelResult:
    """Adds the author's own calls to the engines' unchecked advice, which speaks of PTX."""
    if not result.findings or (language := language_of(module.text, kernel)) is CUDA:
        return result
    located = {(instruction.line, instruction.column): instruction for instruction in kernel.instructions}

    def translated(finding: Finding) -> Finding:
        own = language.at(filter(None, (located.get((site.ptx_line, site.ptx_column)) for site in finding.sites)))
        is_about_order = finding.fix and finding.kind not in ("out-of-bounds", "misaligned", "uninitialized")
        return replace(finding, fix=_translated(finding.fix, own)) if is_about_order else finding

    return replace(result, findings=tuple(map(translated, result.findings)))


def _translated(fix: str, language: Language) -> str:
    fix = fix.replace("`__syncwarp()`", "`bar.warp.sync`")
    if language.is_automatic and not language.calls:
        return f"the compiler left this out, since {language.name} synchronizes shared memory itself. In PTX: {fix}"
    named = re.findall(r"`([^`]+)`", fix) or (["bar.sync"] if fix.startswith("put a barrier") else [])
    calls = [language.call(name + operand) for name in named for operand in ("", " 0", " -1")]
    if language.ordering and "acquire" in fix and "tensormap" not in fix:
        for order, access in ("release", "signals"), ("acquire", "waits"):
            calls.append(f"{language.ordering.format(order=order, scope='gpu')}  # for the atomic that {access}")
    lines = [f"  {call}" for call in dict.fromkeys(calls) if call]
    return "\n".join([f"{fix}; in {language.name}:", *lines]) if lines else fix
