"""The commands that compute features from audio: fbank, mfcc, plp, spectrogram and pitch.

They differ only in their help, and in the options of their kind of features.
"""

import sys
from collections.abc import Callable
from typing import Any

import click

import featkit
from featkit._cli import common_flags as common
from featkit._cli import report
from featkit._cli.flags import Flag, KaldiCommand, flags_of
from featkit._cli.running import (
    describe_audio,
    describe_parts,
    given_flags,
    part_counts,
    pop_permission,
    print_summary,
    run_job,
)
from featkit._engines.constants import BACKENDS
from featkit._frontend.kinds import FEATURE_KINDS
from featkit._frontend.presets import MODEL_PRESETS, PRESETS
from featkit._frontend.resolver import FrontEndOptions
from featkit._frontend.settings import extraction_fields
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.specifiers import to_bytes
from featkit._job.summaries import Summary
from featkit._options.declare import as_flag
from featkit._options.job import ExtractionOutputOptions, InputOptions, ManifestOptions

_MOST_USED_BY_ALL = "config", "segments", "data_dir", "compress", "skip_bad", "jobs"
_ONLY_WITH_DATA_DIR = "feat_dir", "speed_dir", "fix_data_dir"


def _extraction_command(
    kind: str, *, most_used: tuple[str, ...]
) -> Callable[[Callable[..., None]], click.Command]:
    """Decorate the function of the command for one kind of features."""
    return click.command(
        kind,
        cls=KaldiCommand,
        usage="(AUDIO OUT [OUT_SCP] | --data-dir DIR)",
        make_params=lambda: _params(kind),
        most_used=most_used + _MOST_USED_BY_ALL,
    )


@_extraction_command("fbank", most_used=("preset", "model", "num_mel_bins", "chunk"))
def fbank_command(**flags: Any) -> None:
    """Compute log-mel features, Kaldi's or another model's.

    AUDIO is a wav.scp (also scp:FILE, or - for standard input), a WAV archive (ark:FILE), one audio
    file or a folder of them; a manifest of lhotse, NeMo, WeNet, SpeechBrain or Common Voice; a
    saved Hugging Face dataset; or shards in tar, Parquet or Arrow. OUT is an archive's name, - for
    standard output, a Kaldi specifier such as ark,t:-, npy:DIR for a NumPy file of each utterance,
    x.parquet for a table with the text and speakers too, or any other OUT of convert. OUT_SCP gets
    an index of an archive or a folder.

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
    _extract("fbank", given_flags(flags))


@_extraction_command("mfcc", most_used=("num_ceps", "num_mel_bins", "with_pitch"))
def mfcc_command(**flags: Any) -> None:
    """Compute Kaldi's mel-frequency cepstra.

    AUDIO, OUT and OUT_SCP are as for fbank.

    \b
    Examples:
      featkit mfcc wav.scp out.ark out.scp
      featkit mfcc --config=conf/mfcc_hires.conf --data-dir data/train --feat-dir mfcc
      featkit mfcc --with-pitch --then add-deltas wav.scp out.ark out.scp
    """
    _extract("mfcc", given_flags(flags))


@_extraction_command("plp", most_used=("num_ceps", "with_pitch"))
def plp_command(**flags: Any) -> None:
    """Compute Kaldi's cepstra by perceptual linear prediction.

    AUDIO, OUT and OUT_SCP are as for fbank.

    \b
    Examples:
      featkit plp wav.scp out.ark out.scp
      featkit plp --config=conf/plp.conf --with-pitch --data-dir data/train --feat-dir plp
    """
    _extract("plp", given_flags(flags))


@_extraction_command("spectrogram", most_used=("sample_frequency",))
def spectrogram_command(**flags: Any) -> None:
    """Compute Kaldi's log power spectrum.

    The log energy takes the place of the bin at 0 Hz. AUDIO, OUT and OUT_SCP are as for fbank.

    \b
    Examples:
      featkit spectrogram wav.scp out.ark out.scp
      featkit spectrogram --sample-frequency 8000 --allow-downsample wav.scp out.ark out.scp
    """
    _extract("spectrogram", given_flags(flags))


@_extraction_command("pitch", most_used=("process", "min_f0", "max_f0"))
def pitch_command(**flags: Any) -> None:
    """Track pitch as Kaldi does.

    A frame says how voiced it is (NCCF), and its pitch in Hz. AUDIO, OUT and OUT_SCP are as for
    fbank. To have pitch beside other features, give those --with-pitch.

    \b
    Examples:
      featkit pitch wav.scp out.ark out.scp
      featkit pitch --process --config=conf/pitch.conf wav.scp out.ark out.scp
    """
    _extract("pitch", given_flags(flags))


def _extract(kind: str, flags: dict[str, Any]) -> None:
    if flags.pop("print_config", False):
        _print_config(kind, flags)
        return
    _check_arguments(flags)
    function = featkit.extract_data_dir if "data_dir" in flags else featkit.extract_features
    summary = run_job(kind, function, flags | {"features": kind})
    _print_summary(kind, summary, flags.get("part"))
    _warn_of_lists_to_fix(getattr(summary, "lists_to_fix", ()))


def _check_arguments(flags: dict[str, Any]) -> None:
    """Require either AUDIO and OUT or a data directory, and no mixture of the two."""
    context = click.get_current_context()
    if "data_dir" in flags:
        if "audio" in flags or "segments" in flags:
            message = "--data-dir takes the place of AUDIO, OUT and --segments"
            raise click.UsageError(message, context)
        return
    for name in _ONLY_WITH_DATA_DIR:
        if name in flags:
            raise click.UsageError(f"{as_flag(name)} needs --data-dir", context)
    if "output" not in flags:
        raise click.UsageError("both AUDIO and OUT are needed, or else --data-dir", context)


def _print_config(kind: str, flags: dict[str, Any]) -> None:
    names = {"preset", "model", "config", "global_cmvn", "pitch_config", *extraction_fields(kind)}
    allow_commands = pop_permission(flags, default=False)
    front_end = FrontEndOptions(kind, **{name: flags[name] for name in flags if name in names})
    with ChildProcesses() as children:
        settings = front_end.resolve(Inputs(children), allow_commands=allow_commands)
        sys.stdout.buffer.write(to_bytes(settings.as_config()))


def _print_summary(kind: str, summary: Summary, only_part: int | None) -> None:
    decimals = 2 if summary.audio_seconds >= 360 else 4
    hours = f"{summary.audio_seconds / 3600:.{decimals}f} hours"

    trimmed = getattr(summary, "trimmed", 0)  # Only a data directory's summary has it.
    more_counts = f", {trimmed:,} trimmed" if trimmed else ""
    more_counts += describe_parts(summary, only_part)

    details = ""
    parts_made, parts = part_counts(summary)
    # The hours include parts that were up to date, and those would inflate the speed.
    if parts_made == (1 if only_part else parts):
        details += (
            f", {summary.audio_seconds / summary.elapsed_seconds:,.0f} times real time on "
            f"{summary.device} with {report.plural(summary.jobs, 'job')}"
        )
    details += f"; backend {summary.backend}, preset {summary.preset}{describe_audio(summary)}"
    print_summary(kind, summary, amount=hours, more_counts=more_counts, details=details)


def _warn_of_lists_to_fix(lists: tuple[str, ...]) -> None:
    """Say which of a data directory's lists would fail Kaldi's validate_data_dir.sh."""
    if lists == ("spk2utt",):
        report.warning(
            "spk2utt does not say what utt2spk says, so Kaldi will not accept the directory yet. "
            "The statistics follow utt2spk. To make spk2utt anew, remove it and run featkit again."
        )
    elif lists:
        report.warning(
            f"Kaldi will not accept the directory yet: {', '.join(lists)} must be "
            "sorted, tidied or trimmed to match feats.scp. "
            "Run featkit again with --fix-data-dir, or Kaldi's fix_data_dir.sh."
        )


def _params(kind: str) -> list[click.Parameter]:
    """All parameters of a command, in the order of its help."""
    return [
        *common.arguments("audio?", "output?", "index?"),
        *_base_flags(kind),
        common.file(
            "--segments",
            "Input",
            "Cut utterances from the recordings: lines of KEY RECORDING START END [CHANNEL], "
            "or lhotse's supervisions.",
        ),
        *flags_of(InputOptions),
        *common.shell_commands(),
        *flags_of(ManifestOptions),
        *_data_dir_flags(),
        *common.parts(),
        *_feature_flags(kind),
        *common.table_output(ExtractionOutputOptions),
        common.jobs(),
        *_device_flags(),
    ]


def _base_flags(kind: str) -> list[Flag]:
    """The flags that say where the defaults of all other options come from."""
    presets = [name for name in PRESETS if kind == "fbank" or name not in MODEL_PRESETS]
    return [
        *common.front_end(
            "Base",
            preset_help=f"Where the defaults come from: {', '.join(presets)}.  "
            "[default: featkit, or kaldi with --config]",
            model_help="In place of a preset: a model's folder, its preprocessor_config.json, or "
            "the YAML of NeMo, ESPnet, WeNet or FunASR.",
            config_help="A Kaldi config, or a data directory or pack that records one. It beats "
            "the preset, and flags beat it. May be repeated.",
        ),
        common.file("--global-cmvn", "Base", "Last of all, apply these means and variances."),
        Flag(
            "--print-config",
            heading="Base",
            is_flag=True,
            help="Print the resolved options as a config, and stop. Kaldi accepts it too, if it "
            "has such features.",
        ),
    ]


def _data_dir_flags() -> list[Flag]:
    heading = "Data directory"
    return [
        common.text(
            "--data-dir",
            heading,
            "DIR",
            "Read a Kaldi data directory, and leave feats.scp, cmvn.scp and the rest in it. "
            "A second run does only what is missing or stale.",
        ),
        common.feat_dir(),
        common.text(
            "--speed-dir",
            heading,
            "DIR",
            "With --speed, the data directory to make of the copies. --data-dir is only read.",
        ),
        common.switch(
            "--fix-data-dir", heading, "Back up the lists, then sort and trim them until all agree."
        ),
    ]


def _feature_flags(kind: str) -> list[Flag]:
    options = FEATURE_KINDS[kind]
    flags = [flag for group in options.groups for flag in flags_of(group)]
    if "with_pitch" in options.fields():
        flags.append(common.pitch_config())
    return flags


def _device_flags() -> list[Flag]:
    return [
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
