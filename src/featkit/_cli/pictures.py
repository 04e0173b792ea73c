"""One matrix as a spectrogram: in the terminal, or as a PNG."""

import io
import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

from featkit._cli.report import printable
from featkit._errors import UsageError, missing_extra_message
from featkit._io.outputs import Outputs
from featkit._io.replacing import kind_starting_with
from featkit._io.specifiers import parse_rspecifier
from featkit._rows import Array, Rows, read_blocks, read_whole

_LINES = 20
_MARGIN = 6
_SHADES = " .:-=+*#%@"
# From quiet to loud: black through purple and orange to pale yellow.
_COLOURS = np.array([(0, 0, 10), (80, 20, 120), (185, 55, 115), (250, 135, 95), (252, 250, 190)])
_WIDEST_PLOT = 4000


def _image(matrix: Array | Rows, most_frames: int, most_bins: int) -> NDArray[np.float64]:
    """(bins, frames), averaged down to at most this size."""
    matrix = matrix if matrix.ndim else read_whole(matrix).reshape(1)
    frames, bins, row = matrix.shape[0], math.prod(matrix.shape[1:]), 0
    times, bands = (
        np.arange(min(size, most)) * size // min(size, most)
        for size, most in ((frames, most_frames), (bins, most_bins))
    )
    sums = np.zeros((len(times), len(bands)))
    for block in read_blocks(matrix):
        values = (abs(block) if block.dtype.kind == "c" else block).reshape(-1, bins).astype("f8")
        values[~np.isfinite(values)] = np.nan
        owners = np.searchsorted(times, row + np.arange(len(values)), "right") - 1
        owners, firsts = np.unique(owners, return_index=True)
        sums[owners] += np.add.reduceat(np.add.reduceat(values, firsts), bands, axis=1)
        row += len(values)
    sums /= np.outer(np.diff(times, append=frames), np.diff(bands, append=bins))
    return sums.T


def _limits(image: NDArray[np.float64]) -> tuple[float, float]:
    """A few outliers, such as digital silence, must not take the whole scale."""
    finite = image[np.isfinite(image)]
    low, high = np.percentile(finite, (2, 99.9)) if finite.size else (0, 1)
    return float(low), float(high if high > low else low + 1)


def spectrogram(matrix: Array | Rows, result: dict[str, Any], console: Console) -> Text:
    """In colour a character holds two bins, one above the other; without, one as a shade."""
    coloured = console.color_system in ("256", "truecolor") and not console.no_color
    image = _image(matrix, max(10, console.width - _MARGIN - 1), _LINES * (1 + coloured))[::-1]
    low, high = _limits(image)
    levels = np.nan_to_num((image - low) / (high - low)).clip(0, 1)
    stops = np.linspace(0, 1, len(_COLOURS))
    colours = np.stack([np.interp(levels, stops, channel) for channel in _COLOURS.T], axis=-1)
    picture, tops = Text(no_wrap=True), range(0, len(levels), 1 + coloured)
    for top in tops:
        last_bin = math.prod(matrix.shape[1:]) - 1
        label = last_bin if top == 0 else 0 if top == tops[-1] else ""
        picture.append(f"{label:>{_MARGIN - 1}} ", "cyan")
        if coloured:
            for upper, lower in zip(
                colours[top], colours[min(top + 1, len(levels) - 1)], strict=True
            ):
                picture.append(
                    "▀", Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower))
                )
        else:
            picture.append("".join(_SHADES[round(x * (len(_SHADES) - 1))] for x in levels[top]))
        picture.append("\n")
    end = f" {result['seconds']['max']:.2f} s"
    picture.append(f"{'':{_MARGIN}}0 s{end:>{max(0, image.shape[1] - 3)}}", "cyan")
    return picture


def save_plot(matrix: Array | Rows, result: dict[str, Any], name: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError(missing_extra_message("--plot", "plot")) from None
    figure = Figure(figsize=(11, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    if matrix.size:
        image = _image(matrix, _WIDEST_PLOT, _WIDEST_PLOT)
        low, high = _limits(image)
        extent = 0, result["seconds"]["max"], -0.5, math.prod(matrix.shape[1:]) - 0.5
        audio_name = axes.imshow(
            image, "magma", vmin=low, vmax=high, origin="lower", aspect="auto", extent=extent
        )
        figure.colorbar(audio_name, label="value", pad=0.01)
    shape = " by ".join(map(str, matrix.shape))
    axes.set_title(printable(f"{result['key']} ({shape})"), parse_math=False)
    axes.set(xlabel="time (s)", ylabel="bin")
    png = io.BytesIO()
    figure.savefig(png, format="png")
    with Outputs() as outputs:
        outputs.listing(name, kind_starting_with("a PNG file", rb"\x89PNG", ".png")).write(
            [png.getvalue()]
        )
        if os.path.isfile(source := parse_rspecifier(result["source"]).name):
            outputs.guard(os.stat(source), source)
