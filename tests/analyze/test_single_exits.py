"""A search for the next piece of work that also ends the loop around it."""

from kernels import arrive, lines, load, repeat, set_up, thread, wait, without_tries

from fenceproof.analyze import Kernel, Precision, build_program
from fenceproof.analyze.pure_regions import PureRegion


def role(name, *step, groups="%n"):
    """Piece %r12 lies in group %i of a table, and has as many steps as that group has pieces."""
    size = "mad.wide.u32 %rd1, %i, 4, %rd20; ld.global.nc.u32 %r11, [%rd1]; and.b32 %r11, %r11, 7;"
    onward = f"sub.u32 %r12, %r12, %r11; add.u32 %i, %i, 1; setp.ge.u32 %p2, %i, {groups}; @%p2 bra {name}_end;"
    search = lines(size, f"setp.lt.u32 %p2, %r12, %r11; @%p2 bra {name}_found;", onward, f"bra {name}_search;")
    start = f"mov.u32 %i, 0; mov.u32 %r12, 0; {name}: add.u32 %r12, %r12, 3; {name}_search:"
    steps = repeat("%r11", *step, "xor.b32 %x, %x, 1;", counter="%j")
    return lines(start, search, f"{name}_found:", steps, f"bra {name}; {name}_end:")


def roles(groups="%n"):
    first, second = role("a", arrive(0), wait(1, "%x")), role("b", wait(0, "%x"), arrive(1), groups=groups)
    return lines(set_up(1, 1), "add.u32 %r9, %n, 1;", thread(0, first), thread(32, second))


def test_its_result_is_a_function_of_its_inputs():
    steps = build_program(Kernel(*load(roles(), threads=64)[1:]), Precision()).steps
    assert sum(isinstance(step.effect, PureRegion) for step in steps) == 2


def test_only_roles_that_search_alike_are_proved():
    assert without_tries(roles(), threads=64, n=(1, 1000)) == "proved"
    assert without_tries(roles(groups="%r9"), threads=64, n=(1, 1000)) == "deadlock"
