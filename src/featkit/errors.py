"""The exceptions that featkit raises on purpose."""


class FeatkitError(Exception):
    """A failure that the user can act on. `message` says where and what, `hint` what to do."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n  {self.hint}" if self.hint else self.message


class DataError(FeatkitError):
    """Bad input, or a job that failed. The command exits with status 1."""


class UsageError(FeatkitError, ValueError):
    """An impossible option or argument. The command exits with status 2."""
