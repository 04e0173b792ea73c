"""Running a command's function with the user's flags, and printing the line that sums it up.

A closing line looks like this. Each command chooses the amount, and adds its own details:

    fbank: 4 utterances, 0.0021 hours, 0 skipped; 0.05 s, 151 times real time on cpu with 2 jobs
"""

import gc
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from featkit._cli import report
from featkit._cli.flags import config_names_tables
from featkit._errors import UsageError
from featkit._io.permission import AllowCommands
from featkit._job.summaries import Summary, TableSummary

T = TypeVar("T")

_MOST_EXTENSIONS_LISTED = 10


def run_job(
    label: str,
    function: Callable[..., T],
    flags: Mapping[str, Any],
    *,
    default_permission: AllowCommands = "lists",
) -> T:
    """Call `function` with the flags that were given as its keywords, and show its progress."""
    keywords = given_flags(flags)
    allow_commands = pop_permission(keywords, default_permission)
    if not gc.isenabled():  # `main` disabled the collector for the imports, which are now done.
        gc.freeze()
        gc.enable()
    with report.progress(label) as progress:
        return function(**keywords, allow_commands=allow_commands, progress=progress)


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the flags that the user did not give, so that the function's defaults apply."""
    return {name: value for name, value in flags.items() if value not in (None, ())}


def pop_permission(flags: dict[str, Any], default: AllowCommands) -> AllowCommands:
    """Remove --allow-commands and --no-commands, and return which files may run commands."""
    is_allowed = flags.pop("allow_commands", False)
    is_forbidden = flags.pop("no_commands", False)
    if is_allowed and is_forbidden:
        raise UsageError("--allow-commands and --no-commands contradict each other", "Give one.")
    if is_allowed:
        return True
    # An scp that a config names is trusted no more than the config itself.
    if is_forbidden or config_names_tables():
        return False
    return default


def print_summary(
    label: str,
    summary: TableSummary,
    *,
    amount: str = "",
    filtered_as: str = "too short",
    more_counts: str = "",
    details: str = "",
) -> None:
    """Print the closing line: `N utterances, AMOUNT, N skipped MORE_COUNTS; SECONDS DETAILS`.

    The amount is the number of frames, unless another is given. `filtered_as` describes the
    utterances that an option left out on purpose.
    """
    counts = [report.plural(summary.utterances, "utterance")]
    if amount or summary.frames:
        counts.append(amount or report.plural(summary.frames, "frame"))
    counts.append(f"{summary.skipped:,} skipped")
    if summary.filtered:
        counts.append(f"{summary.filtered:,} {filtered_as}")
    elapsed = report.format_duration(summary.elapsed_seconds)
    colour = "yellow" if summary.skipped else "green"
    report.say(label, colour, f"{', '.join(counts)}{more_counts}; {elapsed}{details}")


def part_counts(summary: TableSummary) -> tuple[int, int]:
    """Return how many parts a job made, and how many it has: both 0 for a job without parts."""
    # isinstance would have to import the parts, which most jobs do without.
    return getattr(summary, "parts_made", 0), getattr(summary, "parts", 0)


def describe_parts(summary: TableSummary, only_part: int | None) -> str:
    """The clause of the closing line about parts. `only_part` is the value of --part."""
    made, total = part_counts(summary)
    if only_part:
        outcome = "made" if made else "was up to date"
        return f"; part {only_part} of {total} {outcome}, to be indexed by a run without --part"
    if not total:
        return ""
    text = f"; {made} of {report.plural(total, 'part')} made"
    if not made:
        return f"{text}, all up to date"
    return f"{text}, the rest up to date" if made < total else text


def describe_audio(summary: TableSummary) -> str:
    """The clause of the closing line about the audio. It is empty if the job read none."""
    if not isinstance(summary, Summary) or not summary.sample_rates:
        return ""
    text = f"; at {' and '.join(map(str, summary.sample_rates))} Hz"
    if summary.resampled:
        text += f", {summary.resampled:,} resampled with {summary.resampler}"
    if summary.mixed_down:
        text += f", {summary.mixed_down:,} mixed down"
    if summary.dialect:
        text += f"; read as {summary.dialect}"
    if summary.columns:
        text += f" ({report.describe_columns(summary.columns)})"
    if summary.other_files:
        counts = [
            f"{count:,} {extension or 'with no extension'}"
            for extension, count in summary.other_files
        ]
        text += f"; not taken for audio: {', '.join(counts[:_MOST_EXTENSIONS_LISTED])}"
        if len(counts) > _MOST_EXTENSIONS_LISTED:
            text += f" and {len(counts) - _MOST_EXTENSIONS_LISTED} more kinds"
    return text
