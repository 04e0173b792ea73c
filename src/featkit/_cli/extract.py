"""`featkit fbank`, and the commands for the other kinds of features."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import click

from featkit._cli import report, shared
from featkit._cli.flags import Flag, KaldiCommand, flags_of
from featkit._frontend.kinds import FEATURE_KINDS
from featkit._frontend.options import BACKENDS
from featkit._frontend.presets import MODEL_PRESETS, PRESETS
from featkit._frontend.resolver import Request
from featkit._frontend.settings import ExtractionOutputOptions, InputOptions, extraction_fields
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.specifiers import to_bytes
from featkit._options.job import ManifestOptions

_USAGE = "(AUDIO OUT [OUT_SCP] | --data-dir DIR)"
_OWN_FLAGS = {
    "fbank": "preset model num_mel_bins chunk",
    "mfcc": "num_ceps num_mel_bins with_pitch",
    "plp": "num_ceps with_pitch",
    "spectrogram": "sample_frequency",
    "pitch": "process min_f0 max_f0",
}
_DIRECTORY = "Data directory"
_DIRECTORY_FLAGS = [
    Flag(
        "--data-dir",
        heading=_DIRECTORY,
        metavar="DIR",
        help="Read a Kaldi data directory, and leave feats.scp, cmvn.scp and the rest in it. "
        "A second run does only what is missing or stale.",
    ),
    shared.feat_dir(),
    Flag(
        "--speed-dir",
        heading=_DIRECTORY,
        metavar="DIR",
        help="With --speed, the data directory to make of the copies. --data-dir is only read.",
    ),
    shared.switch(
        "--fix-data-dir", _DIRECTORY, "Back up the lists, then sort and trim them until all agree."
    ),
]


def base_flags(kind: str) -> list[Flag]:
    presets = [name for name in PRESETS if kind == "fbank" or name not in MODEL_PRESETS]
    return [
        *shared.front_end(
            "Base",
            f"Where the defaults come from: {', '.join(presets)}.  "
            "[default: featkit, or kaldi with --config]",
            "In place of a preset: a model's folder, its preprocessor_config.json, or the YAML of "
            "NeMo, ESPnet, WeNet or FunASR.",
            "A Kaldi config, or a data directory or pack that records one. It beats the preset, "
            "and flags beat it. May be repeated.",
        ),
        shared.file("--global-cmvn", "Base", "Last of all, apply these means and variances."),
    ]


def _parameters(kind: str) -> list[click.Parameter]:
    return [
        *shared.arguments("audio?", "output?", "index?"),
        *base_flags(kind),
        Flag(
            "--print-config",
            heading="Base",
            is_flag=True,
            help="Print the resolved options as a config, and stop. Kaldi accepts it too, if it "
            "has such features.",
        ),
        Flag(
            "--segments",
            heading="Input",
            metavar="FILE",
            help="Cut utterances from the recordings: lines of KEY RECORDING START END [CHANNEL], "
            "or lhotse's supervisions.",
        ),
        *flags_of(InputOptions),
        *shared.commands(),
        *flags_of(ManifestOptions),
        *_DIRECTORY_FLAGS,
        *shared.parts(),
        *(flag for group in FEATURE_KINDS[kind].groups for flag in flags_of(group)),
        *[shared.pitch_config()] * ("with_pitch" in FEATURE_KINDS[kind].fields()),
        *shared.output(ExtractionOutputOptions),
        shared.jobs(),
        Flag(
            "--device",
            heading="Running",
            metavar="NAME",
            words=("auto", "cpu", "cuda"),
            help="cpu, cuda or cuda:N. auto takes a GPU for a job that repays starting it.  "
            "[default: auto]",
        ),
        Flag(
            "--backend",
            heading="Running",
            metavar="NAME",
            words=BACKENDS,
            help="cpu (the CPU kernel), triton (fused GPU kernel), torch, or torchaudio (a slow "
            "reference).  [default: auto]",
        ),
    ]


def _command(kind: str) -> Callable[[Callable[..., None]], click.Command]:
    """Its flags are made when they are needed, since those of all kinds would slow every start."""

    class Command(KaldiCommand):
        most_used = f"{_OWN_FLAGS[kind]} config segments data_dir compress skip_bad jobs".split()

        @functools.cached_property
        def params(self) -> list[click.Parameter]:  # type: ignore[override]
            return _parameters(kind)

    def decorate(function: Callable[..., None]) -> click.Command:
        del (command := click.command(cls=Command, usage=_USAGE)(function)).params
        return command

    return decorate


@_command("fbank")
def fbank(**flags: Any) -> None:
    """Compute log-mel features, Kaldi's or another model's.

    AUDIO is a wav.scp (also scp:FILE, or - for standard input), a WAV archive (ark:FILE), one audio
    file or a folder of them; a manifest of lhotse, NeMo, WeNet, SpeechBrain or Common Voice; or
    shards in tar or Parquet. OUT is an archive's name, - for standard output, a Kaldi specifier
    such as ark,t:-, npy:DIR for a NumPy file of each utterance, or any other OUT of convert.
    OUT_SCP gets an index of it.

    Exit status 0 means that every utterance was written, apart from those that you allowed to be
    left out. Option names ignore case, and _ equals -.

    \b
    Examples:
      featkit fbank wav.scp out.ark out.scp
      featkit fbank --preset whisper --chunk 30 --write-segments times clips npy:whisper
      featkit fbank --speed 0.9,1,1.1 --write-text text cuts.jsonl.gz out.ark out.scp
      featkit fbank --segments segments --skip-bad 1% wav.scp out.ark out.scp
      featkit fbank --config=conf/fbank.conf scp:wav.scp ark:- | copy-feats ark:- ark,t:-
      featkit fbank --parts 64 wav.scp out.JOB.ark out.scp
      featkit fbank --data-dir data/train --feat-dir fbank --compress
    """
    _run("fbank", shared.given(flags))


@_command("mfcc")
def mfcc(**flags: Any) -> None:
    """Compute Kaldi's mel-frequency cepstra.

    AUDIO, OUT and OUT_SCP are as for fbank.

    \b
    Examples:
      featkit mfcc wav.scp out.ark out.scp
      featkit mfcc --config=conf/mfcc_hires.conf --data-dir data/train --feat-dir mfcc
      featkit mfcc --with-pitch --then add-deltas wav.scp out.ark out.scp
    """
    _run("mfcc", shared.given(flags))


@_command("plp")
def plp(**flags: Any) -> None:
    """Compute Kaldi's cepstra by perceptual linear prediction.

    AUDIO, OUT and OUT_SCP are as for fbank.

    \b
    Examples:
      featkit plp wav.scp out.ark out.scp
      featkit plp --config=conf/plp.conf --with-pitch --data-dir data/train --feat-dir plp
    """
    _run("plp", shared.given(flags))


@_command("spectrogram")
def spectrogram(**flags: Any) -> None:
    """Compute Kaldi's log power spectrum.

    The log energy takes the place of the bin at 0 Hz. AUDIO, OUT and OUT_SCP are as for fbank.

    \b
    Examples:
      featkit spectrogram wav.scp out.ark out.scp
      featkit spectrogram --sample-frequency 8000 --allow-downsample wav.scp out.ark out.scp
    """
    _run("spectrogram", shared.given(flags))


@_command("pitch")
def pitch(**flags: Any) -> None:
    """Track pitch as Kaldi does.

    A frame says how voiced it is (NCCF), and its pitch in Hz. AUDIO, OUT and OUT_SCP are as for
    fbank. To have pitch beside other features, give those --with-pitch.

    \b
    Examples:
      featkit pitch wav.scp out.ark out.scp
      featkit pitch --process --config=conf/pitch.conf wav.scp out.ark out.scp
    """
    _run("pitch", shared.given(flags))


def _run(kind: str, flags: dict[str, Any]) -> None:
    of_directory = [flag.opts[0] for flag in _DIRECTORY_FLAGS if flag.name in flags]
    if flags.pop("print_config", False):
        _print_config(kind, flags)
    elif "data_dir" in flags:
        if flags.keys() & {"audio", "segments"}:
            raise _misuse("--data-dir takes the place of AUDIO, OUT and --segments")
        summary = shared.run_job(kind, "data_dir.extract_data_dir", flags | {"features": kind})
        _summarise(kind, summary, flags.get("part"))
    elif of_directory:
        raise _misuse(f"{of_directory[0]} needs --data-dir")
    elif "output" not in flags:
        raise _misuse("both AUDIO and OUT are needed, or else --data-dir")
    else:
        summary = shared.run_job(kind, "extract.extract_features", flags | {"features": kind})
        _summarise(kind, summary, flags.get("part"))


def _misuse(message: str) -> click.UsageError:
    return click.UsageError(message, click.get_current_context())


def _summarise(kind: str, summary: Any, part: int | None) -> None:
    made, parts, trimmed = (getattr(summary, x, 0) for x in ("parts_made", "parts", "trimmed"))
    counts, speed = (f", {trimmed:,} trimmed" if trimmed else "") + shared.made(summary, part), ""
    if made == (1 if part else parts):
        speed = (
            f", {summary.audio_seconds / summary.elapsed_seconds:,.0f} times real time on "
            f"{summary.device} with {report.plural(summary.jobs, 'job')}"
        )
    hours = f"{summary.audio_seconds / 3600:.{2 if summary.audio_seconds >= 360 else 4}f} hours"
    more = f"{speed}; backend {summary.backend}, preset {summary.preset}{shared.rates(summary)}"
    shared.summarise(kind, summary, amount=hours, counts=counts, more=more)
    if getattr(summary, "lists_to_fix", ()) == ("spk2utt",):
        report.say(
            "warning",
            "yellow",
            "spk2utt does not say what utt2spk says, so Kaldi will not accept the directory yet. "
            "The statistics follow utt2spk. To make spk2utt anew, remove it and run featkit again.",
        )
    elif getattr(summary, "lists_to_fix", ()):
        report.say(
            "warning",
            "yellow",
            f"Kaldi will not accept the directory yet: {', '.join(summary.lists_to_fix)} must be "
            "sorted, tidied or trimmed to match feats.scp. "
            "Run featkit again with --fix-data-dir, or Kaldi's fix_data_dir.sh.",
        )


def _print_config(kind: str, flags: dict[str, Any]) -> None:
    names = {"preset", "model", "config", "global_cmvn", "pitch_config", *extraction_fields(kind)}
    request = Request(
        kind,
        allow_commands=shared.take_permission(flags, default=False),
        **{name: value for name, value in flags.items() if name in names},
    )
    with ChildProcesses() as commands:
        sys.stdout.buffer.write(to_bytes(request.settings(Inputs(commands)).as_config()))
