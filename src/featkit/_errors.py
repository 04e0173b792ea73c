"""The exceptions that featkit raises on purpose.

    FeatkitError
        UsageError       an impossible option or argument; exit status 2
        DataError        bad input; exit status 1, unless --skip-bad leaves the utterance out
            JobError     not one utterance's fault, so never skipped
            Filtered     left out on request, so never counted as bad
            EntryError   damage that hides the rest of an archive

Every message is written once, with the flags of the command line: "Use --snip-edges=false". The
command prints it so. `str(error)`, which a caller in Python sees, has keywords instead:
"Use snip_edges=False".
"""

import errno
import re
from collections.abc import Collection, Iterable, Sequence


class FeatkitError(Exception):
    """A failure that the user can act on. `message` says where and what, `hint` what to do."""

    __module__ = "featkit"  # Tracebacks and pickles show the public name.

    # Pickled errors hold these two attributes, so their names must stay.
    _is_of_config = False  # See `keep_flag_spelling`.
    _names: Sequence[str] = ()  # The caller's keywords that are at fault, known or not.

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        text = command_line_text(self)
        return text if self._is_of_config else flags_as_keywords(text, self._names)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle a private subclass by its bare name, since its module may move in any release."""
        public_type = type(self)
        private_names: list[str] = []
        while public_type.__module__.startswith("featkit._"):
            private_names.insert(0, public_type.__name__)
            public_type = public_type.__bases__[0]
        if not private_names:
            return public_type, self.args, vars(self)
        return public_type._unpickle_subclass, (private_names, *self.args), vars(self)

    @classmethod
    def _unpickle_subclass(cls, names: list[str], message: str, hint: str) -> "FeatkitError":
        """Go down through the subclasses of these names. Pickles hold this method's name.

        A subclass whose module is not loaded cannot be tested for, so its base does as well.
        """
        error_type = cls
        for name in names:
            subclasses = {subclass.__name__: subclass for subclass in error_type.__subclasses__()}
            error_type = subclasses.get(name, error_type)
        return error_type(message, hint)


class UsageError(FeatkitError, ValueError):
    """An impossible option or argument. The command exits with status 2."""

    __module__ = "featkit"


class DataError(FeatkitError):
    """Bad input, or a job that failed. The command exits with status 1."""

    __module__ = "featkit"


class JobError(DataError):
    """A failure that is not one utterance's fault, such as a full disk. It always ends the job."""


class Filtered(DataError):
    """An utterance is left out because the user asked for that, as with --min-duration."""


class EntryError(DataError):
    """Damage in an archive, which hides where the next entry starts. `key` is "" if unknown."""

    def __init__(self, message: str, hint: str = "", key: str = "") -> None:
        super().__init__(message, hint)
        self.key = key


def with_location(error: DataError, place: str) -> DataError:
    """A new error of the same type, whose message starts with `place`, such as `wav.scp:12`."""
    return type(error)(f"{place}: {error.message}", error.hint)


def raise_unless_skippable(error: DataError) -> DataError:
    """Raise an error that must end the job, and return one that is only an utterance's fault.

    The returned error has no traceback, whose frames would keep the utterance's samples alive.
    """
    if isinstance(error, JobError):
        raise error
    return error.with_traceback(None)


_RESOURCE_HINTS = {
    errno.EMFILE: "Raise the limit on open files with `ulimit -n`, or use fewer --jobs.",
    errno.ENFILE: "The system's limit on open files is fs.file-max. Use fewer --jobs.",
    errno.EAGAIN: "Raise the limit on threads and processes with `ulimit -u`, or the container's "
    "on pids, or use fewer --jobs. Each also takes address space, which `ulimit -v` limits.",
    errno.ENOMEM: "Raise the limit on memory, such as `ulimit -v`, or use fewer --jobs.",
}


def resource_limit_error(error: BaseException | None, doing: str = "") -> JobError | None:
    """If `error` means that files, threads or memory ran out, an error that names the limit.

    `doing` starts the message, as in "cannot read a.wav".
    """
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return JobError("cannot start another thread", _RESOURCE_HINTS[errno.EAGAIN])
    if isinstance(error, OSError) and error.errno in _RESOURCE_HINTS:
        message = f"{doing or 'cannot go on'}: {error.strerror}"
        return JobError(message, _RESOURCE_HINTS[error.errno])
    return None


def missing_extra_message(what: str, extra: str) -> str:
    """Say how to install an optional dependency."""
    # The command installs from a folder, because `featkit` on PyPI is another project.
    return f"{what} needs the extra `{extra}`. In featkit's folder, run: pip install '.[{extra}]'"


# Flags for the command line, and keywords for Python


def command_line_text(error: FeatkitError) -> str:
    """The message and the hint as they were written, with flags."""
    return f"{error.message}\n  {error.hint}" if error.hint else error.message


def keep_flag_spelling(error: DataError) -> DataError:
    """Have an error show flags in Python too. That suits a config file, which holds flags."""
    error._is_of_config = True
    return error


_keywords: set[str] = set()


def declare_keywords(names: Iterable[str]) -> None:
    """Note keywords of the Python interface, so that messages show them in place of their flags.

    Public functions and groups of options do this as they are defined, so a new option needs
    nothing here. Any other flag in a message may be another program's, or part of the user's own
    text, and stays as it is.
    """
    _keywords.update(names)


# `re` compiles this at the first error, and not at every start.
_FLAG_OR_QUOTATION = r"""(?mx)
    # Flags within these stay as they are:
      `[^`\n]*`                                             # a command
    | (?<!\w)'[^'\n]*'                                      # the user's text
    | ^\ \ \|\ .*                                           # a line of a command's stderr
    | \b(?:fbank|mfcc|vad|kaldi|convert|cmvn|pack|inspect)\ --\S+   # a command to type
    | --\S+,\ or\ in\ Python                                # a hint that gives both spellings
    # A flag, unless it is within a path, and the value that follows it, if any:
    | (?<![\w/.-])--(?P<flag>[a-z][\w-]*)
      (?: (?: = | \ (?=[0-9]|all\b|each\b|mix\b) ) (?P<value>[\w%.,]*[\w%]) )?
"""


def flags_as_keywords(text: str, more_keywords: Collection[str] = ()) -> str:
    """Respell a message for Python: `--skip-bad 1%` becomes `skip_bad='1%'`.

    `more_keywords` are names that featkit does not know but that the caller gave, such as a typo.
    """

    def respell(match: re.Match[str]) -> str:
        keyword = (match["flag"] or "").replace("-", "_")
        if keyword not in _keywords and keyword not in more_keywords:
            return match[0]
        if match["value"] is None:
            return keyword
        return f"{keyword}={_python_literal(match['value'])}"

    return re.sub(_FLAG_OR_QUOTATION, respell, text) if "--" in text else text


def _python_literal(value: str) -> str:
    """A flag's value as it is written in Python: `3`, `(0.9, 1.1)`, `False` or `'all'`."""
    if re.fullmatch(r"[0-9.]+(,[0-9.]+)*", value):
        return f"({value.replace(',', ', ')})" if "," in value else value
    return value.title() if value in ("true", "false") else repr(value)
