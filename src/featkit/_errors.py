"""The exceptions that featkit raises on purpose."""


class FeatkitError(Exception):
    """A failure that the user can act on. `message` says where and what, `hint` what to do."""

    __module__ = "featkit"  # for tracebacks

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n  {self.hint}" if self.hint else self.message


class DataError(FeatkitError):
    """Bad input, or a job that failed. The command exits with status 1."""

    __module__ = "featkit"


class UsageError(FeatkitError, ValueError):
    """An impossible option or argument. The command exits with status 2."""

    __module__ = "featkit"


class JobError(DataError):
    """Not the fault of one utterance, so no reason to skip it."""


class Filtered(DataError):
    """Not a fault: the utterance is left out because the user asked for that."""


class EntryError(DataError):
    """Damage in an archive, which hides where the next entry starts. `key` may be unknown."""

    def __init__(self, message: str, hint: str = "", key: str = "") -> None:
        super().__init__(message, hint)
        self.key = key


def located(error: DataError, place: str) -> DataError:
    return type(error)(f"{place}: {error.message}", error.hint)


def skippable(error: DataError) -> DataError:
    """The error, if it is one utterance's fault. Otherwise it is raised."""
    if isinstance(error, JobError):
        raise error
    return error.with_traceback(None)


def needs_extra(what: str, extra: str) -> str:
    # Never by name: `featkit` on PyPI is another project.
    return f"{what} needs the extra `{extra}`. In featkit's folder, run: pip install '.[{extra}]'"
