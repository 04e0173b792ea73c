"""Messages are written with flags. A caller in Python is told the keywords that they stand for."""

import errno
import re
from collections.abc import Collection, Sequence

# Only these are changed, so that another program's flags and the user's text stay as they are.
# A test keeps them current.
FLAGS = """
    add-delta-pitch add-normalized-log-pitch add-pov-feature add-raw-log-pitch against
    allow-downsample allow-empty-filters allow-upsample audio-column audio-root backend binary
    blackman-coeff captions cepstral-lifter cepstral-scale channel chunk cmvn columns
    command-timeout compress compress-factor compression-method config data-dir debug-mel delay
    delta-pitch delta-pitch-noise-stddev delta-pitch-scale delta-window deviation-offset device
    dither drop-last-frame dtype dynamic-range edges end-column end-token energy-floor
    exact-pitch-frames feat-dir
    features fix-data-dir format frame-length frame-rate frame-shift frames-per-chunk framing
    global-cmvn high-freq hop-length htk-compat htk-in jobs key-column keys labels log-base
    log-floor log-offset low-freq lowpass-cutoff lowpass-filter-width lpc-order max-f0
    max-feature-vectors max-frames-latency mel-norm mel-scale min-duration min-f0
    min-segment-length model n-fft nccf-ballast nccf-ballast-online no-sync norm-vars
    normalization-left-context normalization-right-context normalize-peak num-ceps num-mel-bins
    omit-unvoiced-utts output-format pad-to pad-with part parts penalty-factor periodic-window
    pitch-config pitch-options pitch-scale pov-offset pov-scale power-offset
    preemphasis-coefficient preemphasis-scope preset print-args process raw-energy
    recompute-frame rejects relocate remove-dc-offset resample-frequency resampler
    return-raw-fft round-to-power-of-two rule sample-frequency sample-scale scheduler seed
    segment-rounding segments shard-size shuffle simulate-first-pass-online skip-bad snip-edges
    soft-min-f0 speaker-column speed speed-dir sphinx-in srand stack-edges stack-fill
    stack-frames stack-shift start-column start-token subtract-mean text text-column then
    tolerance trust-pickle unit unit-variance unknown-token upsample-filter-width use-energy
    use-log-fbank use-power utt2spk vad-energy-mean-scale vad-energy-threshold
    vad-frames-context vad-proportion-threshold value-scale value-shift variance-offset verbose
    vocab vtln-high vtln-low vtln-map vtln-warp win-length window-type with-pitch write-cuts
    write-num-frames write-segments write-text write-utt2dur write-utt2spk
"""
_COMMANDS = "fbank|mfcc|vad|kaldi|convert|cmvn|pack|inspect"
_QUOTED = rf"`[^`\n]*`|(?<!\w)'[^'\n]*'|^  \| .*|\b(?:{_COMMANDS}) --\S+"
_FLAG = re.compile(
    rf"{_QUOTED}|(?<![\w/.-])--([a-z][\w-]*)"
    r"(?:(?:=| (?=[0-9]|all\b|each\b|mix\b))([\w%.,]*[\w%]))?",
    re.MULTILINE,
)
_NUMBERS = re.compile(r"[0-9.]+(,[0-9.]+)*")


def flags_as_keywords(text: str, more: Collection[str] = ()) -> str:
    """`more` are keywords that are none of featkit's, but that the caller gave."""

    def spelled(match: re.Match[str]) -> str:
        name, value = (match[1] or "").replace("-", "_"), match[2]
        if match[1] not in FLAGS.split() and name not in more:
            return match[0]
        if value is None:
            return name
        if _NUMBERS.fullmatch(value):
            return f"{name}=({value.replace(',', ', ')})" if "," in value else f"{name}={value}"
        return f"{name}={value.title() if value in ('true', 'false') else repr(value)}"

    return _FLAG.sub(spelled, text)


# MERGED: The exceptions that featkit raises on purpose.


_LIMITS = {
    errno.EMFILE: "Raise the limit on open files with `ulimit -n`, or use fewer --jobs.",
    errno.ENFILE: "The system's limit on open files is fs.file-max. Use fewer --jobs.",
    errno.EAGAIN: "Raise the limit on threads and processes with `ulimit -u`, or the container's "
    "on pids, or use fewer --jobs. Each also takes address space, which `ulimit -v` limits.",
    errno.ENOMEM: "Raise the limit on memory, such as `ulimit -v`, or use fewer --jobs.",
}


class FeatkitError(Exception):
    """A failure that the user can act on. `message` says where and what, `hint` what to do."""

    __module__ = "featkit"  # for tracebacks
    _is_of_config = False  # Then flags are what the user wrote, and has to change.
    _names: Sequence[str] = ()  # of the options at fault

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:

        return (
            self._with_flags()
            if self._is_of_config
            else flags_as_keywords(self._with_flags(), self._names)
        )

    def _with_flags(self) -> str:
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


def command_line_text(error: FeatkitError) -> str:
    return error._with_flags()


def keep_flag_spelling(error: DataError) -> DataError:
    error._is_of_config = True
    return error


def resource_limit_error(error: BaseException | None, doing: str = "") -> JobError | None:
    """If the error means that the machine has run out of something, one that names the limit."""
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return JobError("cannot start another thread", _LIMITS[errno.EAGAIN])
    if isinstance(error, OSError) and error.errno in _LIMITS:
        return JobError(f"{doing or 'cannot go on'}: {error.strerror}", _LIMITS[error.errno])
    return None


def with_location(error: DataError, place: str) -> DataError:
    return type(error)(f"{place}: {error.message}", error.hint)


def raise_unless_skippable(error: DataError) -> DataError:
    """The error, if it is one utterance's fault. Otherwise it is raised."""
    if isinstance(error, JobError):
        raise error
    return error.with_traceback(None)


def missing_extra_message(what: str, extra: str) -> str:
    # Never by name: `featkit` on PyPI is another project.
    return f"{what} needs the extra `{extra}`. In featkit's folder, run: pip install '.[{extra}]'"
