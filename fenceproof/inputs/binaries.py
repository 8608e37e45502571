"""Gets the PTX out of executables, libraries and objects, with cuobjdump."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePath

from fenceproof.errors import InputError
from fenceproof.inputs import toolkit
from fenceproof.inputs.kernels import KEEP_PTX
from fenceproof.inputs.source import Reading, Source, kernel_names
from fenceproof.launch import Spec
from fenceproof.ptx.text import normalize
from fenceproof.report.wording import listed

_ELF_MACHINE_CUDA = 190
_SECTION = re.compile(r"\n(?:member (.*):|Fatbin (\w+) code:\n=+)\n")
_PROPERTIES = re.compile(r"(?:\w[\w ]*(?: =.*)?\n)*")
_KERNEL_SYMBOL = re.compile(r"(?m)^(?:STT_)?FUNC\b.*ENTRY\s+([\w$]+)$")  # an undefined one has `U` before its name


def embedded_sources(path: Path, spec: Spec | None, reading: Reading) -> list[Source]:
    """The modules that have a kernel. They come from one listing, since extracted files can share a name."""
    modules: list[tuple[str, str]] = []
    compiled: list[str] = []
    member, bare_members, unread = "", dict[str, None](), False
    _, *sections = _SECTION.split(f"\n{_listing(path, reading)}")
    for new_member, kind, body in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        if new_member:
            member = new_member.rpartition(":")[2]
            bare_members[member] = None
        elif kind == "ptx":
            bare_members.pop(member, None)
            text = _PROPERTIES.sub("", body, count=1)
            if ".entry" in text:
                modules.append((_module_name(body[: len(body) - len(text)], member or path.name), text))
        else:
            unread |= kind != "elf"
            compiled += _KERNEL_SYMBOL.findall(body)
    if not modules:
        raise InputError(str(path), None, f"this binary holds no PTX of a kernel; {KEEP_PTX}")

    sources, seen = [], Counter[str]()
    for name, text in modules:
        seen[name] += 1
        label = name if seen[name] == 1 else f"{name}#{seen[name]}"
        sources.append(Source(f"{path}({label})" if len(modules) > 1 else str(path), normalize(text), spec))
    notices = [f"{path}: members with no PTX are left out: {listed(list(bare_members), 6)}"] if bare_members else []
    notices += [f"{path}: code that is kept for link-time optimization is not read"] if unread else []
    with_ptx = {name for _, text in modules for name in kernel_names(text)}
    machine_only = tuple(name for name in dict.fromkeys(compiled) if name not in with_ptx)
    return [replace(sources[0], notices=tuple(notices), machine_only=machine_only), *sources[1:]]


def _listing(path: Path, reading: Reading) -> str:
    with path.open("rb") as stream:
        head = stream.read(20)
    if head.startswith(b"\x7fELF") and int.from_bytes(head[18:20], "little") == _ELF_MACHINE_CUDA:
        raise InputError(
            str(path), None, "this is a cubin, which holds machine code and no PTX; build with `nvcc -ptx -lineinfo`"
        )
    cuobjdump = toolkit.find_tool("cuobjdump")
    if not cuobjdump:
        cause = "this is a binary, not PTX text; reading its PTX needs `cuobjdump`, which the extra `binaries` installs"
        raise InputError(str(path), None, cause)
    with toolkit.scratch(str(path), reading.timeout) as scratch:
        done = scratch.run([cuobjdump, "--all-fatbin", "--dump-ptx", "--dump-elf-symbols", str(path.absolute())])
    if done.status and "does not contain device code" not in done.output:
        last_words = done.output.strip().rpartition("\n")[2]
        raise InputError(str(path), None, f"cuobjdump failed: {last_words}")
    return done.output


def _module_name(header: str, fallback: str) -> str:
    properties = dict(re.findall(r"(?m)^(\w+) = (.*)$", header))
    return f"{PurePath(properties.get('identifier', fallback).strip()).stem}.{properties.get('arch')}.ptx"
