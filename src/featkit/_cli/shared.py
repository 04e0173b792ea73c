"""The flags and the closing line that several commands have."""

import gc
import importlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import click

from featkit._cli import report
from featkit._cli.flags import CONFIG_NAMES_TABLES, Flag, complete_file, flags_of
from featkit._errors import UsageError
from featkit._frontend.kinds import FEATURE_KINDS
from featkit._frontend.presets import PRESETS
from featkit._frontend.settings import InputOptions, OutputOptions
from featkit._io.permission import AllowCommands
from featkit._jit.startup import import_numpy
from featkit._options.job import ManifestOptions


def arguments(*names: str) -> list[click.Parameter]:
    """A name that ends in ? is optional."""
    return [
        click.Argument(
            [name.rstrip("?")], required=not name.endswith("?"), shell_complete=complete_file
        )
        for name in names
    ]


def switch(name: str, heading: str, help: str) -> Flag:
    return Flag(name, heading=heading, boolean=True, type=bool, help=help)


def file(name: str, heading: str, help: str) -> Flag:
    return Flag(name, heading=heading, metavar="FILE", help=help)


def number(name: str, heading: str, metavar: str, help: str) -> Flag:
    return Flag(
        name, heading=heading, metavar=metavar, type=int if metavar == "N" else float, help=help
    )


def allow_commands() -> Flag:
    help = (
        "Run the shell commands that a manifest, a Parquet file or a config holds. Those of a "
        "wav.scp, an scp or a list of shards need it only under inspect and --print-config."
    )
    return switch("--allow-commands", "Input", help)


def take_permission(flags: dict[str, Any], default: AllowCommands = "lists") -> AllowCommands:
    """Removes the two flags that say which files may run commands."""
    allows, forbids = flags.pop("allow_commands", False), flags.pop("no_commands", False)
    if allows and forbids:
        raise UsageError("--allow-commands and --no-commands contradict each other", "Give one.")
    # An scp that a config names is trusted no more than the config.
    forbids = forbids or click.get_current_context().meta.get(CONFIG_NAMES_TABLES, False)
    return True if allows else False if forbids else default


def commands() -> list[Flag]:
    limit = "An utterance is bad if its command runs longer."
    return [
        allow_commands(),
        switch("--no-commands", "Input", "Run no shell command from any file, not even a wav.scp."),
        number("--command-timeout", "Input", "SECONDS", limit),
    ]


def reading() -> list[Flag]:
    trust = "Load pickles that name more than arrays. This runs whatever code they name."
    return [switch("--trust-pickle", "Input", trust), *commands()]


def frame_rate(more: str = "") -> list[Flag]:
    default = "[default: from IN's record or a frame_shift file beside it, else 100]"
    return [
        number("--frame-rate", "Input", "HZ", f"Frames in a second.{more}  {default}"),
        number("--frame-shift", "Input", "MS", "The same, as milliseconds between frames."),
    ]


def front_end(heading: str, preset: str, model: str, config: str) -> list[Flag]:
    """The three ways to name one, with their help."""
    return [
        Flag("--preset", heading=heading, metavar="NAME", words=list(PRESETS), help=preset),
        Flag("--model", heading=heading, metavar="DIR", help=model),
        Flag("--config", heading=heading, metavar="FILE", multiple=True, help=config),
    ]


def pitch_config() -> Flag:
    help = "Kaldi's pitch.conf, or its config for the processing. May be repeated."
    return Flag("--pitch-config", heading="Pitch", metavar="FILE", multiple=True, help=help)


def of_audio(*own: str) -> list[Flag]:
    """For an IN that may be AUDIO. The options of the features are not listed again, and the
    command has its `own` use for some."""
    groups = InputOptions, ManifestOptions, *FEATURE_KINDS.values()
    flags = {x.name: x for group in groups for x in flags_of(group)}
    flags |= {name: Flag(f"--{name}", heading="") for name in ("device", "backend")}
    flags["pitch_config"] = pitch_config()
    flags = {name: flag for name, flag in flags.items() if name not in ("utt2spk", "text", *own)}
    for flag in flags.values():
        flag.hidden = True
    return [
        Flag(
            "--features",
            heading="Audio",
            metavar="NAME",
            words=list(FEATURE_KINDS),
            help=f"One of {', '.join(FEATURE_KINDS)}.",
        ),
        file("--segments", "Audio", "As for fbank."),
        *flags.values(),
    ]


def origin(purpose: str) -> list[Flag]:
    """For stored features."""
    same = "The same, as for fbank."
    return front_end("Input", f"The front end that IN came from, {purpose}.", same, same)


def output(options: type[OutputOptions] = OutputOptions) -> list[Flag]:
    """Those of every command that writes features."""
    return [*flags_of(options), *leaving_out(), no_sync()]


def no_sync() -> Flag:
    help = "Do not wait for the disk. For scratch data: a power cut may tear the output."
    return switch("--no-sync", "Output", help)


def leaving_out() -> list[Flag]:
    limit = "Go on past so many bad utterances: a count, a percentage such as 1%, or all."
    return [
        Flag("--skip-bad", heading="Output", metavar="LIMIT", help=limit),
        file("--rejects", "Output", "List what was left out here: key, tab, reason."),
    ]


def feat_dir() -> Flag:
    help = "Where the archives go.  [default: data/ in the data directory]"
    return Flag("--feat-dir", heading="Data directory", metavar="DIR", help=help)


def parts() -> list[Flag]:
    return [
        number(
            "--parts",
            "Parts",
            "N",
            "Cut the work into so many archives, numbered at the JOB in OUT. Parts fill any "
            "number of cores, and a second run makes only those that are missing or stale.  "
            "[default with --data-dir or --scheduler: as in the last run, or by the lists' size]",
        ),
        number(
            "--part",
            "Parts",
            "N",
            "Make only this part, from 1, by default with one job on the CPU. "
            "A last run without it joins the parts.",
        ),
        Flag(
            "--scheduler",
            heading="Parts",
            metavar="ADDRESS",
            help="Make the parts on this Dask cluster, by default with one job each.",
        ),
    ]


def jobs(default: str = "the usable cores") -> Flag:
    help = f"Cores to use. The output does not depend on it.  [default: {default}]"
    return number("--jobs", "Running", "N", help)


def kaldis_standard_flags() -> list[Flag]:
    """Accepted and ignored, since recipes pass them to every program."""
    return [
        Flag("--verbose", heading="", type=int, hidden=True, expose_value=False),
        Flag("--print-args", heading="", boolean=True, type=bool, hidden=True, expose_value=False),
    ]


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def run_job(
    label: str, function: str, flags: Mapping[str, Any], trusted: AllowCommands = "lists"
) -> Any:
    """Call a `module.function` of the commands with the flags, under a progress bar."""
    import_numpy()
    options, (module, name) = given(flags), function.rsplit(".", 1)
    allowed = take_permission(options, trusted)
    job = getattr(importlib.import_module(f"featkit._commands.{module}"), name)
    with working(label) as progress:
        return job(**options, allow_commands=allowed, progress=progress)


def working(label: str) -> AbstractContextManager[Callable[[int, int | None], None]]:
    """A progress bar, for a job whose imports are done."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    return report.progress(label)


def summarise(
    label: str,
    summary: Any,
    *,
    amount: str = "",
    counts: str = "",
    more: str = "",
    filtered: str = "too short",
) -> None:
    too_short = f", {summary.filtered:,} {filtered}" if summary.filtered else ""
    amount = amount or (report.plural(summary.frames, "frame") if summary.frames else "")
    report.say(
        label,
        "yellow" if summary.skipped else "green",
        f"{report.plural(summary.utterances, 'utterance')}, {amount and f'{amount}, '}"
        f"{summary.skipped:,} skipped{too_short}{counts}; "
        f"{report.duration(summary.elapsed_seconds)}{more}",
    )


def made(summary: Any, part: int | None) -> str:
    """What was done about the parts, if there were any."""
    count, parts = (getattr(summary, name, 0) for name in ("parts_made", "parts"))
    if part:
        done = "made" if count else "was up to date"
        return f"; part {part} of {parts} {done}, to be indexed by a run without --part"
    rest = ", the rest up to date" if 0 < count < parts else "" if count else ", all up to date"
    return f"; {count} of {report.plural(parts, 'part')} made{rest}" if parts else ""


def rates(summary: Any) -> str:
    """What was done to the audio, if there was any."""
    if not getattr(summary, "sample_rates", ()):
        return ""
    text = f"; at {' and '.join(map(str, summary.sample_rates))} Hz"
    if summary.resampled:
        text += f", {summary.resampled:,} resampled with {summary.resampler}"
    if summary.mixed_down:
        text += f", {summary.mixed_down:,} mixed down"
    if others := [f"{count:,} {x or 'with no extension'}" for x, count in summary.other_files]:
        more = f" and {len(others) - 10} more kinds" if others[10:] else ""
        text += f"; not taken for audio: {', '.join(others[:10])}{more}"
    return text
