"""The `featkit` command: the group, and how every ending becomes an exit status."""

import contextlib
import gc
import importlib
import logging
import os
import re
import signal
import sys
from collections import UserDict
from typing import Any, NoReturn

import click

import featkit
from featkit._cli import report, signals
from featkit._errors import FeatkitError, UsageError, command_line_text, resource_limit_error
from featkit._io.archives import FAILED_ENTRY
from featkit._io.sinks import preexisting_bytes


class _Commands(UserDict[str, Any]):
    """Each is imported when it is asked for, so that one does not wait for the flags of all."""

    def __getitem__(self, name: str) -> Any:
        module, function = self.data[name].split(".")
        return getattr(importlib.import_module(f"featkit._cli.{module}"), function)


@click.group(
    commands=_Commands(
        fbank="extract.fbank",
        **{kind: f"extract.{kind}" for kind in ("mfcc", "plp", "spectrogram", "pitch")},
        vad="vad.vad",
        kaldi="kaldi.kaldi",
        convert="convert.convert",
        slice="slice.slice_",
        inspect="inspect.inspect",
        cmvn="cmvn.cmvn",
        pack="pack.pack",
    ),
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
@click.version_option(featkit.__version__, message="featkit %(version)s")
def cli() -> None:
    """Speech features for any model, fast, with no utterance lost in silence.

    \b
    Examples:
      featkit fbank wav.scp out.ark out.scp
      featkit fbank --preset whisper --chunk 30 clips npy:whisper
      featkit pack --preset lhotse cuts.jsonl.gz pack
      featkit inspect out.scp
    """


def _fill_closed_streams() -> None:
    """Otherwise an output file would get the descriptor, and with it what libraries print."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # Features that are sent to a closed standard output must still fail to arrive.
            os.set_inheritable(
                os.open(os.devnull, os.O_RDWR if descriptor == 2 else os.O_RDONLY), True
            )
            setattr(sys, name, open(descriptor, "w" if descriptor else "r"))  # noqa: SIM115


def _fail_reader(arguments: list[str]) -> None:
    """A command line that cannot be parsed still ends the stream that it seems to ask for."""
    names = [word for word in arguments if not word.startswith("--")]
    if len(names) > 2 and re.fullmatch("(ark[a-z,]*:)?-", names[-1]) and not os.isatty(1):
        with contextlib.suppress(OSError):
            if not preexisting_bytes(1):
                os.write(1, FAILED_ENTRY)


def main() -> NoReturn:
    gc.disable()  # until a job begins: imports leave no garbage, but set off many searches for it
    _fill_closed_streams()
    log = logging.getLogger("featkit")
    log.addHandler(report.LogHandler())
    log.setLevel(logging.INFO)
    try:
        with signals.raising():
            status = _run()
    except signals.Signalled as signalled:
        report.say("error", "red", "interrupted")
        status = 128 + int(signalled.args[0])
    gc.freeze()  # There is no garbage to look for on the way out.
    sys.exit(status)


def _run() -> int:
    try:
        if "_FEATKIT_COMPLETE" in os.environ:
            cli.main(prog_name="featkit")
        # Not cli.main(), which would make a closed standard output exit status 1.
        with cli.make_context("featkit", sys.argv[1:]) as context:
            cli.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as ending:
        return ending.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        _fail_reader(sys.argv[1:])
        command = error.ctx.command_path if error.ctx else "featkit"
        report.say("error", "red", f"{error.format_message()}\n  See `{command} --help`.")
        return 2
    except FeatkitError as error:
        report.say("error", "red", command_line_text(error))
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:
        # Python flushes standard output once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except MemoryError:
        report.say("error", "red", "out of memory\n  Use fewer --jobs, or shorter --segments.")
        return 1
    except (OSError, RuntimeError) as error:
        if not (limit := resource_limit_error(error)) and isinstance(error, RuntimeError):
            raise
        report.say("error", "red", command_line_text(limit) if limit else str(error))
        return 1
    return 0
