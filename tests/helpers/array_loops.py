"""Random kernels whose loops synchronize and index a shared array, with a simulation: `import array_loops`."""

from collections import defaultdict
from dataclasses import dataclass, replace
from random import Random

from kernels import SYNC, lines, repeat

THREADS, WORDS = 32, 2048
_NUMBERS = ("word", "per_round", "per_thread", "per_length", "threads", "ragged")


@dataclass(frozen=True)
class Access:
    """By the first `threads` threads. If it is `ragged`, only by those with `tid < ragged * (n - i)`."""

    stores: bool
    word: int
    per_round: int
    per_thread: int
    per_length: int = 0
    threads: int = THREADS
    ragged: int = 0
    syncs: bool = True

    def text(self):
        terms = (("%i", self.per_round), ("%tid_", self.per_thread), ("%n", self.per_length))
        steps = (f"mad.lo.s32 %r1, {register}, {4 * factor}, %r1;" for register, factor in terms if factor)
        guard = f"setp.lt.s32 %p1, %tid_, {self.threads};"
        if self.ragged:
            guard += f"sub.s32 %r3, %n, %i; mul.lo.s32 %r3, %r3, {self.ragged}; setp.lt.and.s32 %p1, %tid_, %r3, %p1;"
        access = "st.shared.u32 [%r1], %tid_;" if self.stores else "ld.shared.u32 %r2, [%r1]; add.u32 %y, %y, %r2;"
        return lines(f"add.s32 %r1, %data, {4 * self.word};", *steps, guard, f"@%p1 {access}", SYNC * self.syncs)

    def words(self, n, i):
        threads = min(self.threads, THREADS, self.ragged * (n - i) if self.ragged else THREADS)
        start = self.word + self.per_round * i + self.per_length * n
        return [(thread, start + self.per_thread * thread) for thread in range(threads)]


@dataclass(frozen=True)
class Loop:
    accesses: tuple[Access, ...]
    extra: int = 0  # rounds beyond n
    from_length: int = 0  # on which it has them

    def text(self):
        count = f"setp.ge.u32 %p2, %n, {self.from_length}; selp.s32 %r5, {self.extra}, 0, %p2; add.s32 %r5, %r5, %n;"
        return lines(count, repeat("%r5", *(access.text() for access in self.accesses)))

    def rounds(self, n):
        return range(n + self.extra * (n >= self.from_length))


def text(loops):
    return lines("mov.u32 %r2, 0;", *(loop.text() for loop in loops), "st.global.u32 [%own], %y;")


def has_fault(loops, n):
    written, readers, writers = set(), defaultdict(set), defaultdict(set)
    for access, i in ((access, i) for loop in loops for i in loop.rounds(n) for access in loop.accesses):
        for thread, word in access.words(n, i):
            rivals = writers[word] | readers[word] if access.stores else writers[word]
            if not 0 <= word < WORDS or rivals - {thread} or not (access.stores or word in written):
                return True
            (writers if access.stores else readers)[word].add(thread)
            written.add(word)
        if access.syncs:
            readers.clear()
            writers.clear()
    return False


def _sound(random, longest):
    threads = random.choice([1, 4, THREADS])
    layouts = [(0, threads, 1, 0), (0, threads + 1, 1, 0), (0, 1, longest, 0), (-threads, -threads, 1, threads)]
    layouts += [(WORDS - threads, -threads, 1, 0), (0, 1, 0, 0) if threads == 1 else (1, 2 * threads, 2, 0)]
    store = Access(True, *random.choice(layouts), threads, random.choice([0, 0, 0, 8]))
    load = replace(store, stores=False)
    mirrored = replace(load, word=load.word + load.per_thread * (threads - 1), per_thread=-load.per_thread)
    backwards = replace(
        load, word=load.word - load.per_round, per_round=-load.per_round, per_length=load.per_length + load.per_round
    )
    read = random.choice([load, mirrored, backwards, replace(load, per_thread=0)])
    shapes = [[(store,), (read,)], [(store, mirrored)], [(store, replace(mirrored, syncs=False))]]
    shapes += [[(store,), (read, store)], [(store,), (replace(load, syncs=False), store), (read,)]]
    return [Loop(accesses) for accesses in random.choice(shapes)]


def _changed(random, loop, longest):
    if random.random() < 0.25:
        return replace(loop, extra=random.choice([-1, 1]), from_length=random.randint(1, longest))
    accesses = list(loop.accesses)
    access, name = accesses[at := random.randrange(len(accesses))], random.choice([*_NUMBERS, "syncs"])
    value = not access.syncs if name == "syncs" else getattr(access, name) + random.choice([-1, 1])
    accesses[at] = replace(access, **{name: abs(value) if name == "ragged" else value})
    return replace(loop, accesses=tuple(accesses))


def random_kernel(seed):
    """Its loops and its longest length. Most are a sound kernel with one small change."""
    random = Random(seed)
    loops = _sound(random, longest := random.choice([20, 30, 31, 32, 33, 62, 63, 64, 65]))
    if random.random() < 0.75:
        at = random.randrange(len(loops))
        loops[at] = _changed(random, loops[at], longest)
    return loops, longest
