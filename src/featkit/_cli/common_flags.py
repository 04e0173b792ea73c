"""The arguments and flags that several commands share.

The first five functions make a parameter of a certain type. The others each make one flag, or a
list of flags that belong together.
"""

import click

from featkit._cli.flags import Flag, complete_file, flags_of
from featkit._frontend.kinds import FEATURE_KINDS
from featkit._frontend.presets import PRESETS
from featkit._options.job import InputOptions, ManifestOptions, OutputOptions


def arguments(*names: str) -> list[click.Parameter]:
    """Positional arguments that name files. A name that ends in `?` is optional."""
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


def text(name: str, heading: str, metavar: str, help: str) -> Flag:
    return Flag(name, heading=heading, metavar=metavar, help=help)


def number(name: str, heading: str, metavar: str, help: str) -> Flag:
    """An integer if `metavar` is N, and otherwise a float."""
    value_type = int if metavar == "N" else float
    return Flag(name, heading=heading, metavar=metavar, type=value_type, help=help)


def allow_commands() -> Flag:
    return switch(
        "--allow-commands",
        "Input",
        "Run the shell commands that a manifest, a Parquet file or a config holds. Those of a "
        "wav.scp, an scp or a list of shards need it only under inspect and --print-config.",
    )


def shell_commands() -> list[Flag]:
    """Which shell commands inside files may run, and for how long."""
    return [
        allow_commands(),
        switch("--no-commands", "Input", "Run no shell command from any file, not even a wav.scp."),
        number(
            "--command-timeout",
            "Input",
            "SECONDS",
            "An utterance is bad if its command runs longer.",
        ),
    ]


def table_input() -> list[Flag]:
    """What a stored table may make featkit run."""
    help = "Load pickles that name more than arrays. This runs whatever code they name."
    return [switch("--trust-pickle", "Input", help), *shell_commands()]


def frame_rate(more_help: str = "") -> list[Flag]:
    """The two ways to give the frame rate of stored features."""
    default = "[default: from IN's record or a frame_shift file beside it, else 100]"
    return [
        number("--frame-rate", "Input", "HZ", f"Frames in a second.{more_help}  {default}"),
        number("--frame-shift", "Input", "MS", "The same, as milliseconds between frames."),
    ]


def front_end(heading: str, *, preset_help: str, model_help: str, config_help: str) -> list[Flag]:
    """The three ways to name a front end."""
    return [
        Flag("--preset", heading=heading, metavar="NAME", words=list(PRESETS), help=preset_help),
        Flag("--model", heading=heading, metavar="DIR", help=model_help),
        Flag("--config", heading=heading, metavar="FILE", multiple=True, help=config_help),
    ]


def front_end_of_input(purpose: str) -> list[Flag]:
    """Name the front end that stored features came from."""
    return front_end(
        "Input",
        preset_help=f"The front end that IN came from, {purpose}.",
        model_help="The same, as for fbank.",
        config_help="The same, as for fbank.",
    )


def pitch_config() -> Flag:
    help = "Kaldi's pitch.conf, or its config for the processing. May be repeated."
    return Flag("--pitch-config", heading="Pitch", metavar="FILE", multiple=True, help=help)


def audio_input(*, without: tuple[str, ...] = ()) -> list[Flag]:
    """The flags of an extraction, for a command whose IN may be audio.

    Most are hidden, since the help of fbank lists them. `without` names those that the command
    declares itself, with a meaning of its own.
    """
    groups = InputOptions, ManifestOptions, *FEATURE_KINDS.values()
    hidden = {flag.name: flag for group in groups for flag in flags_of(group)}
    hidden["device"] = Flag("--device", heading="")
    hidden["backend"] = Flag("--backend", heading="")
    hidden["pitch_config"] = pitch_config()
    for name in ("utt2spk", "text", *without):
        del hidden[name]
    for flag in hidden.values():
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
        *hidden.values(),
    ]


def table_output(options: type[OutputOptions] = OutputOptions) -> list[Flag]:
    """The flags of every command that writes features."""
    return [*flags_of(options), *bad_utterances(), no_sync()]


def bad_utterances() -> list[Flag]:
    return [
        text(
            "--skip-bad",
            "Output",
            "LIMIT",
            "Go on past so many bad utterances: a count, a percentage such as 1%, or all.",
        ),
        file("--rejects", "Output", "List what was left out here: key, tab, reason."),
    ]


def no_sync() -> Flag:
    help = "Do not wait for the disk. For scratch data: a power cut may tear the output."
    return switch("--no-sync", "Output", help)


def feat_dir() -> Flag:
    help = "Where the archives go.  [default: data/ in the data directory]"
    return text("--feat-dir", "Data directory", "DIR", help)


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
        text(
            "--scheduler",
            "Parts",
            "ADDRESS",
            "Make the parts on this Dask cluster, by default with one job each.",
        ),
    ]


def jobs(default: str = "the usable cores") -> Flag:
    help = f"Cores to use. The output does not depend on it.  [default: {default}]"
    return number("--jobs", "Running", "N", help)


def ignored_kaldi_flags() -> list[Flag]:
    """Kaldi's recipes pass these to every program, so they are accepted and ignored."""
    return [
        Flag("--verbose", heading="", type=int, hidden=True, expose_value=False),
        Flag("--print-args", heading="", boolean=True, type=bool, hidden=True, expose_value=False),
    ]
