"""Protocols on strong accesses."""

from itertools import pairwise

from differential import statements as s
from differential.families import parts
from differential.programs import Program, Role

_WRITE = "mad.wide.u32 %g, %role, 4, %sink; st.global.u32 [%g], %value;"


def _read(role):
    return f"ld.global.u32 %x, [%sink+{4 * role}]; add.u32 %sum, %sum, %x;"


def _strong(dice, verb, semantics, scope, operands):
    """A release or an acquire of a flag, by the access itself or by a fence beside it."""
    space = "shared" if "word" in operands else "global"
    scope = dice.right(scope, "cta", "sys")
    if dice.flip():
        form = f"{dice.right(semantics, 'relaxed')}.{scope}.{space}"
        return [f"{verb.replace('*', form)} {operands};"]
    weak = f"volatile.{space}" if verb[:2] in ("ld", "st") and dice.flip(0.3) else f"relaxed.{scope}.{space}"
    fence = dice.choice(("fence.acq_rel", "fence.sc")) + f".{dice.right(scope, 'cta')};"
    return [fence, f"{verb.replace('*', weak)} {operands};"][:: 1 if semantics == "release" else -1]


def flags(dice):
    """Data goes down a chain of two or three threads, each link through a flag."""
    count, by_cta = dice.choice((2, 2, 3)), dice.flip(0.6)
    scope, roles = "gpu" if by_cta else "cta", [Role() for _ in range(count)]
    in_shared = not by_cta and dice.flip()
    given = ("@%zero st.shared.u32 [word], 0;", "@%zero st.shared.u32 [word+8], 0;", "bar.sync 0;") * in_shared
    roles[0].before.append("st.global.u32 [%sink], %value;")
    for link, (writer, reader) in enumerate(pairwise(roles)):
        flag = f"[{'word' if in_shared else '%flags'}+{8 * link}]"
        verb, operands = dice.choice(
            (
                ("st.*.u32", f"{flag}, 1"),
                ("st.*.v2.u32", f"{flag}, {{1, 1}}"),
                ("red.*.add.u32", f"{flag}, 1"),
                ("atom.*.exch.b32", f"%y, {flag}, 1"),
            )
        )
        writer.before += _strong(dice, verb, "release", scope, operands)
        read, *fence = _strong(dice, "ld.*.u32", "acquire", scope, f"%y, {flag}")
        once = f"{read} setp.ne.u32 %p, %y, 1; @%p ret;"
        reader.before += [s.spin_until(read, 1) if dice.flip(0.7) or reader is not roles[-1] else once, *fence]
        reader.before.append(dice.choice(("ld.global.u32 %x, [%sink];", "st.global.u32 [%sink], %value;")))
    return Program("flags", roles, given=given, ctas=count if by_cta else 1)


def _relay(dice, read, lanes, warps):
    """Thread 0 runs `read`, and all threads of its CTA get its %z and are ordered after it."""
    if lanes == warps == 1:
        return read
    ask = s.only("%zero", *read)
    if warps == 1 and dice.flip():
        return [ask, "shfl.sync.idx.b32 %z, %z, 0, 31, -1;", dice.right(s.WARP_BARRIER, s.CHORES[0])]
    tell = "@%zero st.shared.u32 [word], %z;"
    return [ask, tell, s.CTA_BARRIER, "ld.shared.u32 %z, [word];", *dice.right([s.CTA_BARRIER], [])]


def _is_busy(body):
    return "st." in str(body) or "bar." in str(body)


def _shape(dice):
    """The lanes and warps of a CTA."""
    return dice.choice(((1, 1), (1, 1), (2, 1), (1, 2)))


def polling(dice):
    """A CTA waits for two flags or for a count, in a loop that does more than read one word."""
    (lanes, warps), counts = _shape(dice), dice.flip(0.4)
    writers, places = dice.choice((1, 2)) if warps == 1 else 2, (0, 0) if counts else (0, dice.right(4, 0))
    roles = [Role() for _ in range(writers)]
    for number, place in enumerate(places):
        raised = _strong(dice, "red.*.add.u32", "release", "gpu", f"[%flags+{place}], 1")
        roles[number % writers].before += [f"st.global.u32 [%sink+{4 * number}], %value;", *raised]
    verb, more = dice.choice((("ld.*.u32", ""), ("ld.*.u32", ""), ("atom.*.add.u32", ", 0")))
    read = _strong(dice, verb, "acquire", "gpu", f"%z, [%flags]{more}")
    if not counts:
        read += _strong(dice, "ld.*.u32", "acquire", "gpu", "%w, [%flags+4]")
        read.append(dice.right("add.u32 %z, %z, %w;", "or.b32 %z, %z, %w; shl.b32 %z, %z, 1;"))
    body = [*_relay(dice, read, lanes, warps), *parts.chores(dice, 0.4)]
    spin = s.repeat(body, f"setp.{dice.choice(('eq', 'ge'))}.u32 %p, %z, {dice.right(2, 1, 3)};")
    roles.append(Role(lanes, ["mov.u32 %z, 0; mov.u32 %w, 0;", spin, _read(0), _read(1)], copies=warps))
    return Program("polling", roles, ctas=writers // warps + 1, named=dice.flip(0.7), busy=_is_busy(body))


def lock(dice):
    """Two CTAs update a word under a lock."""
    lanes, warps = _shape(dice)
    verb, operands = dice.choice((("atom.*.cas.b32", "0, 1"), ("atom.*.exch.b32", "1")))
    take = _relay(dice, _strong(dice, verb, "acquire", "gpu", f"%z, [%flags], {operands}"), lanes, warps)
    verb, result = dice.choice((("st.*.u32", ""), ("atom.*.exch.b32", "%y, ")))
    give = _strong(dice, verb, "release", "gpu", f"{result}[%flags], {dice.right(0, 1)}")
    update = "mad.wide.u32 %g, %tid_, 4, %sink; ld.global.u32 %x, [%g]; add.u32 %x, %x, %value; st.global.u32 [%g], %x;"
    spin = s.repeat([*take, *parts.chores(dice, 0.3)], f"setp.eq.u32 %p, %z, {dice.right(0, 1)};")
    code = ["mov.u32 %z, 1;", spin, update, *[s.CTA_BARRIER] * (lanes * warps > 1), s.only("%zero", *give)]
    return Program("lock", [Role(lanes, code, copies=2 * warps)], ctas=2, busy=_is_busy(spin))


def stop_flag(dice):
    """Two warps work in rounds until thread 0 raises a flag, which each reads for itself."""
    flag, space = dice.choice((("[word]", "shared"), ("[%flags]", "global")))
    form = f"{dice.choice(('volatile', 'relaxed.cta', 'relaxed.gpu'))}.{space}.u32"
    meet = dice.choice(("bar.sync 1, 64;", "bar.sync 1, 64;", s.CTA_BARRIER))
    raised = f"setp.eq.and.u32 %q, %i, {dice.choice((0, 1, '%pick'))}, %zero; @%q st.{form} {flag}, 1;"
    test = f"ld.{form} %y, {flag}; setp.ne.u32 %p, %y, 0;"
    exchange = [_WRITE, meet, "xor.b32 %a, %role, 1; mad.wide.u32 %g, %a, 4, %sink; ld.global.u32 %x, [%g];"]
    work = [*(exchange if dice.flip() else dice.right([meet], [])), raised, *dice.right([meet], [], [s.WARP_BARRIER])]
    endless = dice.flip()

    def role(copies):
        if endless:  # the count stops, so that there are only so many states
            return Role(1, [s.until(test, *work, "add.u32 %i, %i, 1; min.u32 %i, %i, 2;")], copies=copies)
        return Role(1, loop=[f"{test} @%p ret;", *work], copies=copies)

    roles = [role(2)] if dice.flip(0.7) else [role(1), role(1)]
    given = ("@%zero st.shared.u32 [word], 0;", s.CTA_BARRIER) * (space == "shared")
    return Program("stop flag", roles, given=given, trips=(1, 1) if endless else (3, 3))


def tickets(dice):
    """Each thread publishes a word and each CTA takes a ticket; the last CTA reads all the words."""
    warps = dice.choice((1, 1, 2))
    ctas = dice.choice((2, 3)) if warps == 1 else 2

    def role(copies):
        scope, operation = dice.right("gpu", "cta"), dice.choice(("add.u32 %z, [%flags], 1", "inc.u32 %z, [%flags], 9"))
        fence, relaxed = dice.choice((f"fence.acq_rel.{scope};", "membar.gl;")), f"atom.global.{operation};"
        ordered = f"atom.{dice.right('acq_rel', 'release', 'acquire', 'relaxed')}.{scope}.global.{operation};"
        take = dice.right(
            dice.choice(([ordered], [fence, relaxed, fence])), [relaxed], [fence, relaxed], [relaxed, fence]
        )
        last = s.unless(f"setp.ne.u32 %p, %z, {dice.right(ctas - 1, 0)};", *map(_read, range(ctas * warps)))
        code = ["mov.u32 %z, 9;", _WRITE, *[s.CTA_BARRIER] * (warps > 1), *_relay(dice, take, 1, warps), last]
        return Role(1, code, copies=copies)

    roles = [role(ctas * warps)] if dice.flip(0.6) else [role(warps) for _ in range(ctas)]
    return Program("tickets", roles, ctas=ctas, named=dice.flip())
