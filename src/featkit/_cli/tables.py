"""The result of `inspect`, for people. Strings go through Text, so none is read as markup."""

from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from featkit._cli import pictures
from featkit._cli.report import duration, plural, printable

_BAR_WIDTH = 40
_TALLIES = {
    "dimensions": "dimensions",
    "sample_rates": "sample rates",
    "channels": "channels",
    "encodings": "encodings",
    "other_files": "other files",
    "dtypes": "types",
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with status 1, which means that there are problems.


def show(result: dict[str, Any], matrix: Any) -> None:
    console = _Console(highlight=False)

    def section(title: str, rows: Iterator[tuple[str, ...]], *justify: Any) -> None:
        table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        for position, side in enumerate(justify):
            table.add_column(style="" if position else "cyan", justify=side, overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(printable(title), "bold"), table, "")

    title = f"{result['source']}: {result.get('key', result['kind'])}"
    section(title, _facts(result), "left", "left")
    if len(result["histogram"]) > 1:
        section("Lengths", _histogram(result["histogram"]), "right", "right", "left")
    if matrix is not None and matrix.size:
        console.print(pictures.spectrogram(matrix, result, console), "")
    if comparison := result.get("comparison"):
        section(f"Against {comparison['against']}", _differences(comparison), "left", "left")
    problems = result["problems"]
    verdict = (
        (plural(len(problems), "problem"), "bold red") if problems else ("No problems", "green")
    )
    console.print(Text(*verdict))
    for problem in problems:
        key, text = problem["key"], problem["problem"]
        console.print(
            Text(printable(f"  {text}" if key in text else f"  {key}: {text}")), soft_wrap=True
        )


def _facts(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "utterances", f"{result['utterances']:,}"
    yield "hours", f"{result['hours']:.{2 if result['hours'] >= 0.1 else 4}f}"
    if "frames" in result:
        rate = f"{result['frame_rate']:g} a second, from {result['frame_rate_origin']}"
        yield "frames", f"{result['frames']:,}, at {rate}"
        if padding := result["padding_frames"]:
            yield "padding", f"{padding:,} of those frames, which the lengths leave out"
        if front_end := result["front_end"]:
            yield "front end", _front_end(front_end)
    if (seconds := result["seconds"]) and result["utterances"] > 1:
        yield "lengths", ", ".join(f"{name} {duration(value)}" for name, value in seconds.items())
    elif seconds:
        yield "length", duration(seconds["max"])
    for name, title in _TALLIES.items():
        if tally := result.get(name):
            counted = (f"{value} ({count:,})" for value, count in tally.items())
            yield title, ", ".join(counted if len(tally) > 1 else tally)
    if values := result["values"]:
        title = "values" if result["kind"] == "features" else "samples"
        yield title, ", ".join(f"{name} {value:.5g}" for name, value in values.items())


def _front_end(known: dict[str, Any]) -> str:
    preset = known["preset"] and f", preset {known['preset']}"
    made = f"{known['features']}{preset}" if known["features"] else "not one for all utterances"
    return "; then ".join([made, *known["changes"]])


def _histogram(bins: list[dict[str, Any]]) -> Iterator[tuple[str, str, str]]:
    most = max(one["count"] for one in bins)
    for one in bins:
        bar = "█" * -(-one["count"] * _BAR_WIDTH // most)
        yield f"{one['from']:.2f} to {one['to']:.2f} s", f"{one['count']:,}", bar


def _differences(comparison: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "rule", comparison["rule"]
    yield "different", f"{comparison['different']:,} of {comparison['compared']:,}"
    if comparison["mean_difference"] is not None:
        yield "mean difference", f"{comparison['mean_difference']:.3g}"
    if worst := comparison["worst"]:
        here, there = (f"{float(value):.7g}" for value in worst["values"])
        place = f"{worst['key']}, frame {worst['frame']}, bin {worst['bin']}"
        yield "worst", f"{place}: {here} here, {there} there"
    if comparison["likely_cause"]:
        yield "likely cause", comparison["likely_cause"]
