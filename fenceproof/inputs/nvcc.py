"""Builds CUDA source to PTX, once for each architecture, and reads the launches of its host code."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from fenceproof.errors import InputError
from fenceproof.frames import is_library
from fenceproof.inputs import toolkit
from fenceproof.inputs.definitions import parameter_names
from fenceproof.inputs.host_code import HOST_FLAGS, PROBE, HostCode, may_launch
from fenceproof.inputs.neighbours import spec_for
from fenceproof.inputs.source import Reading, Shape, Source, kernel_names
from fenceproof.launch import Spec
from fenceproof.ptx.text import normalize, read_text

DEFAULT_ARCH = "sm_90a"
_ARCH, _GENCODE = ("-arch", "--gpu-architecture"), ("-gencode", "--generate-code")
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_MAX_WARNINGS = 5


@dataclass(frozen=True, slots=True)
class Command:
    """How one file is compiled."""

    path: Path  # as it is shown
    flags: tuple[str, ...]
    folder: Path | None = None  # that the flags are relative to
    nvcc: str | None = None


@dataclass(slots=True)
class _Build:
    command: Command
    spec: Spec | None
    flags: list[str]  # without the architectures
    architectures: list[str]  # none if nothing names one
    modules: dict[str, str] = field(default_factory=dict)  # by the architecture asked for
    included: set[Path] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)
    host: HostCode | None = None
    failure: InputError | None = None


def built_sources(commands: Sequence[Command], reading: Reading) -> list[Source]:
    """A file that does not build goes to `reading.failures`. A kernel gets its launches from all the files."""
    builds = []
    for command in commands:
        try:
            builds.append(_plan(command, reading))
        except InputError as error:
            reading.failures.append(error)

    def run(steps: list[Callable[[], None]]) -> None:
        toolkit.in_parallel(lambda step: step(), steps, reading.jobs)

    # The host code is compiled only where it may launch something; which headers it has is known after the PTX.
    wanted = [build for build in builds if not (reading.given.block or (build.spec and build.spec.block))]
    at_once = [build for build in wanted if may_launch(build.command.path)]
    run([
        *(partial(_build_ptx, build, arch, reading) for build in builds for arch in build.architectures or [""]),
        *(partial(_read_host, build, reading) for build in at_once),
    ])  # fmt: skip
    later = [build for build in wanted if build not in at_once and any(map(may_launch, build.included))]
    run([partial(_read_host, build, reading) for build in later])

    reading.consulted.update(path for build in builds for path in build.included)
    reading.failures += [build.failure for build in builds if build.failure]
    return [source for build in builds for source in _sources(build, builds)]


def split_flags(flags: Sequence[str], names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The values of these options, and all the other flags."""
    values, others, words = [], [], iter(flags)
    for word in words:
        name, equals, value = word.partition("=")
        if name in names:
            values.append(value if equals else next(words, ""))
        else:
            others.append(word)
    return values, others


def _plan(command: Command, reading: Reading) -> _Build:
    file = str(command.path)
    reading.consulted.add(command.path)
    nvcc = command.nvcc or toolkit.find_tool("nvcc")
    if not nvcc:
        raise InputError(file, None, "CUDA source needs `nvcc`, which is not on PATH; or give the PTX")
    # nvcc hands file names to a shell in double quotes, where these characters would be run as code.
    if re.search(r'[$`"\\\n]', command.path.absolute().as_posix()):
        raise InputError(file, None, 'nvcc cannot safely take a path with $, `, ", \\ or a line break; rename it')
    try:
        before, after = (shlex.split(os.environ.get(name, "")) for name in _FLAG_VARIABLES)
    except ValueError as error:
        raise InputError(file, None, f"{' or '.join(_FLAG_VARIABLES)} cannot be split: {error}") from None
    named, flags = split_flags([*before, *command.flags, *after], _ARCH)
    generated, flags = split_flags(flags, _GENCODE)
    _, flags = split_flags(flags, ("-code", "--gpu-code"))
    build = _Build(replace(command, nvcc=nvcc), spec_for(command.path, reading), flags, [])
    if named and named[-1].startswith("all"):
        with toolkit.scratch(file, reading.timeout) as scratch:
            steps = _nvcc(build, scratch, "-c", "--dryrun", f"-arch={named.pop()}").output
        generated += re.findall(r"-arch (compute_\w+)", steps)
        named = []
    wanted = [re.sub(r"^.*arch=[\"']?(\w+).*$", r"\1", value) for value in (*generated, *named[-1:])]
    build.architectures = list(dict.fromkeys(arch.replace("compute_", "sm_") for arch in wanted))
    return build


def _nvcc(build: _Build, scratch: toolkit.Scratch, *flags: str) -> toolkit.Finished:
    command = build.command
    source = command.path.absolute() if command.folder or str(command.path).startswith("-") else command.path
    environment = {name: value for name, value in os.environ.items() if name not in _FLAG_VARIABLES}
    return scratch.run([str(command.nvcc), *build.flags, *flags, str(source)], command.folder, environment)


def _build_ptx(build: _Build, arch: str, reading: Reading) -> None:
    file = str(build.command.path)
    debug = [] if {"-G", "--device-debug"} & set(build.flags) else ["-lineinfo"]
    try:
        with toolkit.scratch(file, reading.timeout) as scratch:
            output, rule = scratch.folder / "kernel.ptx", scratch.folder / "kernel.d"
            outputs = ("-o", str(output), "-MMD", "-MF", str(rule))
            done = _nvcc(build, scratch, "-ptx", *debug, f"-arch={arch or DEFAULT_ARCH}", *outputs)
            build.included.update(_prerequisites(rule, build.command.folder))
            if done.status or not output.is_file():
                which = f" for {arch}" if len(build.architectures) > 1 else ""
                raise InputError(file, None, f"nvcc failed{which}:\n{done.messages}")
            build.modules[arch] = normalize(read_text(output))
    except InputError as error:
        build.failure = build.failure or error
        return
    warnings = re.findall(r"(?m)^\S.*\bwarning\b *[#:].*", done.output)
    build.notices += [f"{file}: nvcc says: {warning}" for warning in warnings[:_MAX_WARNINGS]]
    if len(warnings) > _MAX_WARNINGS:
        build.notices.append(f"{file}: nvcc has {len(warnings) - _MAX_WARNINGS} more warnings")


def _prerequisites(rule: Path, folder: Path | None) -> list[Path]:
    """The user's files in a rule for make."""
    words = re.findall(r"(?:\\ |[^\s\\])+", read_text(rule).partition(" :")[2]) if rule.is_file() else []
    return [Path(folder or "", word.replace("\\ ", " ")) for word in words if not is_library(word)]


def _read_host(build: _Build, reading: Reading) -> None:
    file, arch = str(build.command.path), next(iter(build.architectures), DEFAULT_ARCH).replace("sm_", "compute_")
    target = "-arch=native" if arch == "native" else f"-gencode=arch={arch},code={arch}"
    try:
        with toolkit.scratch(file, reading.timeout) as scratch:
            probe, dump = scratch.folder / "probe.h", scratch.folder / "host.gimple"
            probe.write_text(PROBE)
            flags = ("-c", "-w", "-fdevice-syntax-only", target, "-include", probe)
            outputs = ("-Xcompiler", f"{HOST_FLAGS}={dump}", "-o", scratch.folder / "host.o")
            done = _nvcc(build, scratch, *map(str, (*flags, *outputs)))
            if done.status or not dump.is_file():
                first = next((line for line in done.output.split("\n") if re.search("error|fatal", line)), "no dump")
                raise InputError(file, None, f"that takes GCC and a recent nvcc, and here gives: {first}")
            build.host = HostCode(read_text(dump), build.command.folder)
    except InputError as error:
        build.notices.append(f"{file}: its launches are not read; {error.cause}")


def _sources(build: _Build, builds: Sequence[_Build]) -> Iterator[Source]:
    path = build.command.path
    hint = "" if build.architectures else "; `--nvcc-flags` takes another `-arch`"
    for arch in (arch for arch in build.architectures or [""] if arch in build.modules):
        text = build.modules[arch]
        target = next(iter(re.findall(r"(?m)^\.target\s+(\w+)", text)), arch)
        launches = {name: found for name in kernel_names(text) if (found := _launches(name, build, builds))}
        yield Source(
            f"{path}({target})" if len(build.architectures) > 1 else str(path),
            text,
            build.spec,
            assumptions=(f"the source is built for {target}{hint}",),
            notices=tuple(build.notices),
            launches=launches,
            names=parameter_names(text),
        )


def _launches(kernel: str, own: _Build, builds: Sequence[_Build]) -> tuple[Shape, ...]:
    hosts = [(build.host, build is own) for build in builds if build.host]
    return tuple(shape for host, is_own in hosts for shape in host.launches(kernel, static_too=is_own))
