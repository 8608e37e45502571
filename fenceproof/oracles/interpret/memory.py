"""Address spaces and their contents.

A generic address is the number of a window, shifted left by `WINDOW_BITS`, plus an offset. Each global buffer has a
window of its own and starts in the middle of it, so that a stray address still names the buffer that it came from.
"""

from __future__ import annotations

from msgspec import Struct

from fenceproof.launch.samples import Data

WINDOW_BITS = 46
MIDDLE = 1 << WINDOW_BITS - 1
WINDOWS = {"shared": 1, "local": 2, "param": 3}
FIRST_BUFFER = 8
RANK_SHIFT = 24
FRAME = 1 << 24  # bytes of local memory for each thread
CALL_PARAMS = 1 << 20  # where the parameters of inlined calls start, both as .param and as .local addresses


class Memory(Struct, frozen=True, eq=False):
    name: str
    space: str  # "global", "shared", "tensor", or "private" where nothing can race
    cta: int = -1  # the owner of shared or tensor memory
    size: int | None = None  # of a global buffer, if known
    fill: int = 0  # the word that it holds where nothing was written
    named: bool = True  # False: the launch promises that plain stores to it do not collide
    data: Data | None = None  # in place of `fill`, which is then -1
    written_by: str = ""  # as the spec says


class Contents:
    """Sparse: it keeps the 32-bit words that differ from their memory's fill."""

    __slots__ = ("_words",)

    def __init__(self) -> None:
        self._words: dict[Memory, dict[int, int]] = {}

    def copy(self) -> Contents:
        twin = Contents()
        twin._words = {memory: words.copy() for memory, words in self._words.items()}
        return twin

    def key(self) -> object:
        return frozenset((m, frozenset(words.items())) for m, words in self._words.items() if words)

    def is_zero(self, memory: Memory) -> bool:
        return not memory.fill and not self._words.get(memory)

    def _fetch(self, memory: Memory, data: Data, offset: int, size: int) -> None:
        words = self._words.setdefault(memory, {})
        for index in range(offset >> 2, (offset + size + 3) >> 2):
            if index not in words:
                words[index] = data.read(4 * index, 4)

    def read(self, memory: Memory, offset: int, size: int) -> int:
        if memory.data:
            self._fetch(memory, memory.data, offset, size)
        words, first, skip = self._words.get(memory, {}), offset >> 2, offset & 3
        if size == 4 and not skip:
            return words.get(first, memory.fill)
        value = sum(words.get(first + i, memory.fill) << 32 * i for i in range((skip + size + 3) >> 2))
        return value >> 8 * skip & (1 << 8 * size) - 1

    def write(self, memory: Memory, offset: int, size: int, value: int) -> bool:
        """Whether anything changed."""
        if memory.data:
            self._fetch(memory, memory.data, offset, size)
        words, first, skip = self._words.setdefault(memory, {}), offset >> 2, offset & 3
        hole, value, changed = (1 << 8 * size) - 1 << 8 * skip, value << 8 * skip, False
        for index in range(first, first + ((skip + size + 3) >> 2)):
            old = words.get(index, memory.fill)
            new = (old & ~hole | value & hole) & 0xFFFFFFFF
            if new != old:
                changed = True
                if new == memory.fill:
                    del words[index]
                else:
                    words[index] = new
            hole, value = hole >> 32, value >> 32
        return changed

    def _held(self, memory: Memory, offset: int, size: int) -> list[int]:
        words, span = self._words.get(memory, {}), range(offset >> 2, (offset + size) >> 2)
        return [i for i in words if i in span] if len(words) < len(span) else [i for i in span if i in words]

    def clear(self, memory: Memory, offset: int, size: int) -> None:
        """Whole words."""
        if memory.fill:
            self.write(memory, offset, size, 0)
        for index in [] if memory.fill else self._held(memory, offset, size):
            del self._words[memory][index]

    def move(self, target: Memory, to: int, source: Memory, start: int, size: int) -> None:
        """Whole words."""
        indices = range(start >> 2, (start + size) >> 2) if source.fill else self._held(source, start, size)
        moved = [(4 * index - start, self.read(source, 4 * index, 4)) for index in indices]
        self.clear(target, to, size)
        for offset, word in moved:
            self.write(target, to + offset, 4, word)
