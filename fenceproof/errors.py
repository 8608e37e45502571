"""The two ways in which a run stops short: bad input, and input that we cannot decide."""


class InputError(Exception):
    """A file that the user gave is unreadable or wrong. The command exits with 2."""

    def __init__(self, file: str, line: int | None, cause: str) -> None:
        super().__init__(file, line, cause)
        self.file, self.line, self.cause = file, line, cause

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.cause}" if self.line else f"{self.file}: {self.cause}"


class Undecided(Exception):
    """Valid input that is beyond the checker. The verdict is `unknown`; `remedy` says what would help."""

    def __init__(self, cause: str, line: int | None = None, remedy: str = "") -> None:
        super().__init__(cause, line, remedy)
        self.cause, self.line, self.remedy = cause, line, remedy

    def __str__(self) -> str:
        return self.cause
