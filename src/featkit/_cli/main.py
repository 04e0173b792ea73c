"""The entry point of the `featkit` command, which turns every ending into an exit status.

The status is 0 for a complete job, 1 for bad data or a failed job, 2 for bad usage, and 128 plus
the signal's number after a signal or a closed standard output.
"""

import contextlib
import gc
import importlib
import logging
import os
import re
import signal
import sys
from collections import UserDict
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

import click

from featkit._cli import report
from featkit._errors import FeatkitError, UsageError, command_line_text, resource_limit_error
from featkit._io.archives import FAILED_ENTRY
from featkit._io.sinks import preexisting_bytes
from featkit._version import VERSION

# The module of this package that defines each command, as the function `NAME_command`.
_MODULE_OF_COMMAND = {
    "fbank": "extract",
    "mfcc": "extract",
    "plp": "extract",
    "spectrogram": "extract",
    "pitch": "extract",
    "vad": "table_commands",
    "kaldi": "kaldi",
    "convert": "table_commands",
    "slice": "table_commands",
    "inspect": "table_commands",
    "cmvn": "table_commands",
    "pack": "table_commands",
}
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_SIGNAL_RETRY_SECONDS = 0.01


class _LazyCommands(UserDict[str, Any]):
    """Stores each command's module name, and imports the command when click looks it up."""

    def __getitem__(self, name: str) -> click.Command:
        module = importlib.import_module(f"featkit._cli.{self.data[name]}")
        command: click.Command = getattr(module, f"{name}_command")
        return command


@click.group(
    commands=_LazyCommands(_MODULE_OF_COMMAND),
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
@click.version_option(VERSION, message="featkit %(version)s")
def cli() -> None:
    """Speech features for any model, fast, with no utterance lost in silence.

    \b
    Examples:
      featkit fbank wav.scp out.ark out.scp
      featkit fbank --preset whisper --chunk 30 clips npy:whisper
      featkit pack --preset lhotse cuts.jsonl.gz pack
      featkit inspect out.scp
    """


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit. Installed scripts and links name this function."""
    # Imports leave no garbage, but set off many collections. A job enables the collector again.
    gc.disable()
    _open_closed_standard_streams()
    log = logging.getLogger("featkit")
    log.addHandler(report.LogHandler())
    log.setLevel(logging.INFO)
    try:
        with _signals_as_exceptions():
            status = _run_command()
    except _Interrupted as interrupt:
        report.error("interrupted")
        status = 128 + interrupt.signal_number
    gc.freeze()  # This spares the interpreter a last collection on its way out.
    sys.exit(status)


def _run_command() -> int:
    """Run the command, print any error that it ends with, and return the exit status."""
    try:
        if "_FEATKIT_COMPLETE" in os.environ:  # The shell is asking for completions.
            cli.main(prog_name="featkit")
        # cli.main() would turn a closed standard output into exit status 1.
        with cli.make_context("featkit", sys.argv[1:]) as context:
            cli.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as ending:
        return ending.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        _fail_next_program_in_pipe(sys.argv[1:])
        command = error.ctx.command_path if error.ctx else "featkit"
        report.error(f"{error.format_message()}\n  See `{command} --help`.")
        return 2
    except FeatkitError as error:
        report.error(command_line_text(error))
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:
        # Python flushes standard output once more at exit, and that must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except MemoryError:
        report.error("out of memory\n  Use fewer --jobs, or shorter --segments.")
        return 1
    except (OSError, RuntimeError) as error:
        if limit_error := resource_limit_error(error):
            report.error(command_line_text(limit_error))
        elif isinstance(error, RuntimeError):
            raise
        else:
            report.error(str(error))
        return 1
    return 0


def _open_closed_standard_streams() -> None:
    """Put /dev/null on each standard stream that the process was started without.

    Otherwise an output file would get the free descriptor, and with it whatever libraries print.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # Standard output is opened read-only, so that writing features to it still fails.
            access = os.O_RDWR if name == "stderr" else os.O_RDONLY
            os.set_inheritable(os.open(os.devnull, access), True)
            setattr(sys, name, open(descriptor, "r" if name == "stdin" else "w"))  # noqa: SIM115


def _fail_next_program_in_pipe(arguments: list[str]) -> None:
    """Write an invalid entry, if a command line that cannot be parsed seems to ask for `ark:-`.

    The next program in the pipe would take an empty stream for an empty table, and succeed.
    """
    names = [word for word in arguments if not word.startswith("--")]
    is_to_stdout = len(names) > 2 and re.fullmatch("(ark[a-z,]*:)?-", names[-1])
    if is_to_stdout and not os.isatty(1):
        with contextlib.suppress(OSError):
            if not preexisting_bytes(1):
                os.write(1, FAILED_ENTRY)


class _Interrupted(BaseException):
    """Unwinds the job after a signal, so that its children and unfinished files are removed."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


@contextlib.contextmanager
def _signals_as_exceptions() -> Iterator[None]:
    """Raise `_Interrupted` on Ctrl-C, SIGTERM and SIGHUP, unless they are ignored, as by nohup."""
    handled = [number for number in _STOP_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    try:
        for number in handled:
            signal.signal(number, _on_signal)
        yield
    finally:
        # Nothing is left to unwind, so a later signal could only cause a traceback.
        for number in (*handled, signal.SIGALRM):
            signal.signal(number, signal.SIG_IGN)


def _on_signal(number: int, frame: FrameType | None) -> None:
    """Raise `_Interrupted` if that is safe, or else set a timer to try again."""
    if _is_safe_to_raise(frame):
        raise _Interrupted(number)
    signal.signal(signal.SIGALRM, lambda _, later_frame: _on_signal(number, later_frame))
    signal.setitimer(signal.ITIMER_REAL, _SIGNAL_RETRY_SECONDS)


def _is_safe_to_raise(frame: FrameType | None) -> bool:
    """False where an exception would be swallowed, or leave a lock held that workers wait for."""
    if frame and frame.f_code.co_name in ("__enter__", "__exit__"):
        return False
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("importlib", "llvmlite") or frame.f_code.co_name == "__del__":
            return False
        frame = frame.f_back
    return True
