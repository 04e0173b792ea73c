"""`featkit fbank`."""

import sys
from typing import Any

import click

from featkit.cli import report, shared
from featkit.cli.flags import Flag, KaldiCommand, flags_of
from featkit.cli.startup import import_numpy
from featkit.features.options import PRESETS, ColumnOptions, FrameOptions, MelOptions
from featkit.jobs.settings import FIELDS, InputOptions, RunOptions, resolve
from featkit.streams.commands import Commands
from featkit.streams.inputs import Inputs
from featkit.streams.names import to_bytes

_PARAMETERS: list[click.Parameter] = [
    *(click.Argument([name], required=False) for name in ("audio", "output", "index")),
    Flag(
        "--preset",
        heading="Base",
        metavar="NAME",
        help=f"Where the defaults come from: {', '.join(PRESETS)}.  "
        "[default: featkit, or kaldi with --config]",
    ),
    Flag(
        "--config",
        heading="Base",
        metavar="FILE",
        multiple=True,
        help="A Kaldi config. It beats the preset, and flags beat it. May be repeated.",
    ),
    Flag(
        "--print-config",
        heading="Base",
        is_flag=True,
        help="Print the resolved options as a config that Kaldi accepts too, and stop.",
    ),
    Flag(
        "--segments",
        heading="Input",
        metavar="FILE",
        help="Cut utterances from the recordings: lines of KEY RECORDING START END [CHANNEL].",
    ),
    *flags_of(InputOptions),
    shared.no_commands(),
    *flags_of(FrameOptions),
    *flags_of(MelOptions),
    *flags_of(ColumnOptions),
    *shared.leaving_out(),
    *flags_of(RunOptions),
    shared.jobs(),
    Flag(
        "--device",
        heading="Running",
        metavar="NAME",
        help="cpu, cuda or cuda:N. auto takes a GPU for a job that repays starting it.  "
        "[default: auto]",
    ),
    Flag(
        "--backend",
        heading="Running",
        metavar="NAME",
        help="numba (the CPU kernel), triton (fused GPU kernel), torch, or torchaudio (a slow "
        "reference).  [default: auto]",
    ),
]


@click.command(cls=KaldiCommand, usage="AUDIO OUT [OUT_SCP]", params=_PARAMETERS)
def fbank(
    audio: str | None,
    output: str | None,
    index: str | None,
    print_config: bool,
    no_commands: bool | None,
    **flags: Any,
) -> None:
    """Compute Kaldi's log-mel filterbank features.

    AUDIO is a wav.scp (also scp:FILE, or - for standard input), a WAV archive (ark:FILE), one audio
    file, or a folder of them. OUT is an archive's name, - for standard output, a Kaldi specifier
    such as ark,t:-, or any other OUT of convert. OUT_SCP gets an index of it.

    Exit status 0 means that every utterance was written, apart from those that you allowed to be
    left out. Option names ignore case, and _ equals -.

    \b
    Examples:
      featkit fbank wav.scp out.ark out.scp
      featkit fbank --segments segments --skip-bad 1% wav.scp out.ark out.scp
      featkit fbank --config=conf/fbank.conf scp:wav.scp ark:- | copy-feats ark:- ark,t:-
    """
    given = shared.given(flags)
    if print_config:
        _print_config(given, allow_commands=not no_commands)
        return
    if audio is None or output is None:
        raise click.UsageError("both AUDIO and OUT are needed", click.get_current_context())

    import_numpy()
    from featkit.jobs.extract import extract_fbank

    with report.progress("fbank") as progress:
        summary = extract_fbank(
            audio, output, index, allow_commands=not no_commands, progress=progress, **given
        )
    too_short = f", {summary.filtered:,} too short" if summary.filtered else ""
    report.say(
        "fbank",
        "yellow" if summary.skipped else "green",
        f"{report.plural(summary.utterances, 'utterance')}, "
        f"{summary.audio_seconds / 3600:.{2 if summary.audio_seconds >= 360 else 4}f} hours, "
        f"{summary.skipped:,} skipped{too_short}; {report.duration(summary.elapsed_seconds)}, "
        f"{summary.audio_seconds / summary.elapsed_seconds:,.0f} times real time on "
        f"{summary.device} with {report.plural(summary.jobs, 'job')}; "
        f"backend {summary.backend}, preset {summary.preset}",
    )


def _print_config(given: dict[str, Any], *, allow_commands: bool) -> None:
    options = {name: value for name, value in given.items() if name in FIELDS}
    with Commands() as commands:
        settings = resolve(
            given.get("preset"),
            given["config"],
            options,
            Inputs(commands),
            allow_commands=allow_commands,
        )
    sys.stdout.buffer.write(to_bytes(settings.as_config()))
