"""The report of `inspect` for people: tables and a spectrogram in the terminal, or a PNG.

The report is the dictionary that `--json` prints. Its strings come from users' files, so each goes
through `printable` and rich's `Text`, and none is read as markup.
"""

import io
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.color import Color
from rich.console import Console, JustifyMethod
from rich.style import Style
from rich.table import Table
from rich.text import Text

from featkit._cli.report import describe_columns, format_duration, plural, printable
from featkit._errors import UsageError, missing_extra_message
from featkit._io.outputs import Outputs
from featkit._io.replacing import kind_starting_with
from featkit._io.specifiers import parse_rspecifier
from featkit._rows import Array, Rows, read_blocks, read_whole

_Json = dict[str, Any]
_Image = NDArray[np.float64]  # (bins, frames)

# The report's counts of utterances by some property, and the title of each.
_TITLE_OF_COUNTS = {
    "dimensions": "dimensions",
    "sample_rates": "sample rates",
    "channels": "channels",
    "encodings": "encodings",
    "other_files": "other files",
    "dtypes": "types",
}
_HISTOGRAM_WIDTH = 40
_SPECTROGRAM_LINES = 20
_AXIS_WIDTH = 6  # characters left of the spectrogram
_MOST_PLOT_PIXELS = 4000  # along each side
# Both go from quiet to loud. The colours are black, purple, pink, orange and pale yellow.
_SHADES = " .:-=+*#%@"
_COLOURS = np.array([(0, 0, 10), (80, 20, 120), (185, 55, 115), (250, 135, 95), (252, 250, 190)])


class _ReportConsole(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with status 1, which means that there are problems.


def print_report(report: _Json, matrix: Array | Rows | None) -> None:
    """Print the report to standard output, with the spectrogram of one key's `matrix`."""
    console = _ReportConsole(highlight=False)
    title = f"{report['source']}: {report.get('key', report['kind'])}"
    _print_section(console, title, _fact_rows(report))
    if len(report["histogram"]) > 1:
        rows = _histogram_rows(report["histogram"])
        _print_section(console, "Lengths", rows, justify=("right", "right", "left"))
    if matrix is not None and matrix.size:
        console.print(_spectrogram(matrix, report["seconds"]["max"], console), "")
    if comparison := report.get("comparison"):
        _print_section(console, f"Against {comparison['against']}", _comparison_rows(comparison))
    _print_problems(console, report["problems"])


def _print_section(
    console: Console,
    title: str,
    rows: Iterable[tuple[str, ...]],
    justify: tuple[JustifyMethod, ...] = ("left", "left"),
) -> None:
    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for column, side in enumerate(justify):
        table.add_column(style="cyan" if column == 0 else "", justify=side, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console.print(Text(printable(title), "bold"), table, "")


def _print_problems(console: Console, problems: list[dict[str, str]]) -> None:
    if not problems:
        console.print(Text("No problems", "green"))
        return
    console.print(Text(plural(len(problems), "problem"), "bold red"))
    for problem in problems:
        key, text = problem["key"], problem["problem"]
        line = text if key in text else f"{key}: {text}"
        console.print(Text(printable(f"  {line}")), soft_wrap=True)


def _fact_rows(report: _Json) -> Iterator[tuple[str, str]]:
    if "dialect" in report:
        yield "dialect", report["dialect"]
        if columns := report["columns"]:
            yield "columns", describe_columns(columns.items())
    if "stored_as" in report:
        yield "stored as", report["stored_as"]
    yield "utterances", f"{report['utterances']:,}"
    decimals = 2 if report["hours"] >= 0.1 else 4
    yield "hours", f"{report['hours']:.{decimals}f}"

    if "frames" in report:
        rate = f"{report['frame_rate']:g} a second, from {report['frame_rate_origin']}"
        yield "frames", f"{report['frames']:,}, at {rate}"
        if padding := report["padding_frames"]:
            yield "padding", f"{padding:,} of those frames, which the lengths leave out"
        if front_end := report["front_end"]:
            yield "front end", _describe_front_end(front_end)

    seconds = report["seconds"]
    if seconds and report["utterances"] > 1:
        lengths = (f"{name} {format_duration(value)}" for name, value in seconds.items())
        yield "lengths", ", ".join(lengths)
    elif seconds:
        yield "length", format_duration(seconds["max"])

    for name, title in _TITLE_OF_COUNTS.items():
        counts = report.get(name, {})
        if len(counts) > 1:
            yield title, ", ".join(f"{value} ({count:,})" for value, count in counts.items())
        elif counts:
            yield title, next(iter(counts))

    if values := report["values"]:
        title = "values" if report["kind"] == "features" else "samples"
        yield title, ", ".join(f"{name} {value:.5g}" for name, value in values.items())


def _describe_front_end(front_end: _Json) -> str:
    if not front_end["features"]:
        first = "not one for all utterances"
    elif front_end["preset"]:
        first = f"{front_end['features']}, preset {front_end['preset']}"
    else:
        first = front_end["features"]
    return "; then ".join([first, *front_end["changes"]])


def _histogram_rows(histogram: list[_Json]) -> Iterator[tuple[str, str, str]]:
    largest = max(row["count"] for row in histogram)
    for row in histogram:
        bar = "█" * math.ceil(row["count"] * _HISTOGRAM_WIDTH / largest)
        yield f"{row['from']:.2f} to {row['to']:.2f} s", f"{row['count']:,}", bar


def _comparison_rows(comparison: _Json) -> Iterator[tuple[str, str]]:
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


def _spectrogram(matrix: Array | Rows, seconds: float, console: Console) -> Text:
    """Draw a matrix in characters, with the highest bin at the top.

    In colour, a character is a half block that shows two bins, one above the other. Without
    colour, it is a shade that shows one.
    """
    has_colour = console.color_system in ("256", "truecolor") and not console.no_color
    bins_per_line = 2 if has_colour else 1
    width = max(10, console.width - _AXIS_WIDTH - 1)
    image = _averaged_image(matrix, width, _SPECTROGRAM_LINES * bins_per_line)[::-1]
    low, high = _colour_range(image)
    levels = np.nan_to_num((image - low) / (high - low)).clip(0, 1)

    picture = Text(no_wrap=True)
    tops = range(0, len(levels), bins_per_line)
    axis_labels = {tops[-1]: 0, tops[0]: _bin_count(matrix) - 1}
    for top in tops:
        picture.append(f"{axis_labels.get(top, ''):>{_AXIS_WIDTH - 1}} ", "cyan")
        if has_colour:
            upper = _as_colours(levels[top])
            lower = _as_colours(levels[min(top + 1, len(levels) - 1)])
            for foreground, background in zip(upper, lower, strict=True):
                picture.append("▀", Style(color=foreground, bgcolor=background))
        else:
            picture.append("".join(_SHADES[round(x * (len(_SHADES) - 1))] for x in levels[top]))
        picture.append("\n")
    end_label = f" {seconds:.2f} s".rjust(image.shape[1] - len("0 s"))
    picture.append(f"{' ' * _AXIS_WIDTH}0 s{end_label}", "cyan")
    return picture


def _as_colours(levels: NDArray[np.float64]) -> list[Color]:
    """Interpolate between `_COLOURS` at levels from 0 to 1."""
    stops = np.linspace(0, 1, len(_COLOURS))
    channels = [np.interp(levels, stops, channel) for channel in _COLOURS.T]
    return [Color.from_rgb(*rgb) for rgb in zip(*channels, strict=True)]


def save_plot(matrix: Array | Rows, report: _Json, path: str) -> None:
    """Save the spectrogram of one key's matrix as a PNG file."""
    png = _render_png(matrix, report)
    with Outputs() as outputs:
        outputs.listing(path, kind_starting_with("a PNG file", rb"\x89PNG", ".png")).write([png])
        source = parse_rspecifier(report["source"]).name
        if os.path.isfile(source):  # The picture must not replace the table that it shows.
            outputs.guard(os.stat(source), source)


def _render_png(matrix: Array | Rows, report: _Json) -> bytes:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError(missing_extra_message("--plot", "plot")) from None
    figure = Figure(figsize=(11, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    if matrix.size:
        image = _averaged_image(matrix, _MOST_PLOT_PIXELS, _MOST_PLOT_PIXELS)
        low, high = _colour_range(image)
        extent = 0, report["seconds"]["max"], -0.5, _bin_count(matrix) - 0.5
        drawn = axes.imshow(
            image, "magma", vmin=low, vmax=high, origin="lower", aspect="auto", extent=extent
        )
        figure.colorbar(drawn, label="value", pad=0.01)
    shape = " by ".join(map(str, matrix.shape))
    axes.set_title(printable(f"{report['key']} ({shape})"), parse_math=False)
    axes.set(xlabel="time (s)", ylabel="bin")
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()


def _bin_count(matrix: Array | Rows) -> int:
    """The number of values in a frame. A vector has one, and higher dimensions are flattened."""
    return math.prod(matrix.shape[1:])


def _averaged_image(matrix: Array | Rows, most_frames: int, most_bins: int) -> _Image:
    """Shrink a matrix to at most this size, by averaging the values that share a pixel.

    A long matrix is read block by block. A pixel with a value that is not finite becomes NaN.
    """
    if matrix.ndim == 0:
        matrix = read_whole(matrix).reshape(1)
    frames, bins = matrix.shape[0], _bin_count(matrix)
    frame_starts = _pixel_starts(frames, most_frames)
    bin_starts = _pixel_starts(bins, most_bins)

    sums = np.zeros((len(frame_starts), len(bin_starts)))
    first_frame = 0
    for block in read_blocks(matrix):
        values = (abs(block) if block.dtype.kind == "c" else block).reshape(-1, bins).astype("f8")
        values[~np.isfinite(values)] = np.nan
        frame_numbers = first_frame + np.arange(len(values))
        pixel_of_frame = np.searchsorted(frame_starts, frame_numbers, "right") - 1
        pixels, starts_in_block = np.unique(pixel_of_frame, return_index=True)
        sums_over_time = np.add.reduceat(values, starts_in_block)
        sums[pixels] += np.add.reduceat(sums_over_time, bin_starts, axis=1)
        first_frame += len(values)

    sums /= np.outer(np.diff(frame_starts, append=frames), np.diff(bin_starts, append=bins))
    return sums.T


def _pixel_starts(size: int, most_pixels: int) -> NDArray[np.int64]:
    """Share `size` indices evenly among the pixels, and return the first index of each."""
    pixels = min(size, most_pixels)
    return np.arange(pixels) * size // pixels


def _colour_range(image: _Image) -> tuple[float, float]:
    """The values for the darkest and the brightest colour.

    They are percentiles, so that a few outliers, such as digital silence, cannot take the scale.
    """
    finite = image[np.isfinite(image)]
    low, high = np.percentile(finite, (2, 99.9)) if finite.size else (0, 1)
    return float(low), float(high if high > low else low + 1)
