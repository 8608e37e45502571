"""Why a replay, or one batch of it, gives no evidence."""


class CannotRun(Exception):
    """This machine cannot launch the counterexample, or not with this steering."""


class MachineFailed(CannotRun):
    """The driver or the GPU failed for a reason that is not the kernel's, so another steering would fare no better."""
