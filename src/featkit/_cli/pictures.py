"""One matrix as a spectrogram: in the terminal, or as a PNG."""

import io
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

from featkit._cli.report import printable
from featkit._errors import UsageError, needs_extra
from featkit._streams.names import parse_read
from featkit._streams.outputs import Outputs

_LINES = 20
_MARGIN = 6
_SHADES = " .:-=+*#%@"
# From quiet to loud: black through purple and orange to pale yellow.
_COLOURS = np.array([(0, 0, 10), (80, 20, 120), (185, 55, 115), (250, 135, 95), (252, 250, 190)])
_WIDEST_PLOT = 4000


def _image(matrix: NDArray[Any], most_frames: int, most_bins: int) -> NDArray[np.float64]:
    """(bins, frames), averaged down to at most this size."""
    values = np.atleast_1d(abs(matrix) if matrix.dtype.kind == "c" else matrix)
    image = values.reshape(len(values), -1).T.astype(np.float64)
    image[~np.isfinite(image)] = np.nan
    for axis, most in enumerate((most_bins, most_frames)):
        if (size := image.shape[axis]) > most:
            starts = np.arange(most) * size // most
            widths = np.expand_dims(np.diff(starts, append=size), 1 - axis)
            image = np.add.reduceat(image, starts, axis) / widths
    return image


def _limits(image: NDArray[np.float64]) -> tuple[float, float]:
    """A few outliers, such as digital silence, must not take the whole scale."""
    finite = image[np.isfinite(image)]
    low, high = np.percentile(finite, (2, 99.9)) if finite.size else (0, 1)
    return float(low), float(high if high > low else low + 1)


def spectrogram(matrix: NDArray[Any], result: dict[str, Any], console: Console) -> Text:
    """In colour a character holds two bins, one above the other; without, one as a shade."""
    coloured = console.color_system in ("256", "truecolor") and not console.no_color
    image = _image(matrix, max(10, console.width - _MARGIN - 1), _LINES * (1 + coloured))[::-1]
    low, high = _limits(image)
    levels = np.nan_to_num((image - low) / (high - low)).clip(0, 1)
    stops = np.linspace(0, 1, len(_COLOURS))
    colours = np.stack([np.interp(levels, stops, channel) for channel in _COLOURS.T], axis=-1)
    picture, tops = Text(no_wrap=True), range(0, len(levels), 1 + coloured)
    for top in tops:
        last_bin = matrix[:1].size - 1 if matrix.ndim else 0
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


def save_plot(matrix: NDArray[Any], result: dict[str, Any], name: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError(needs_extra("--plot", "plot")) from None
    figure = Figure(figsize=(11, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    if matrix.size:
        image = _image(matrix, _WIDEST_PLOT, _WIDEST_PLOT)
        low, high = _limits(image)
        extent = 0, result["seconds"]["max"], -0.5, matrix.size // len(np.atleast_1d(matrix)) - 0.5
        shown = axes.imshow(
            image, "magma", vmin=low, vmax=high, origin="lower", aspect="auto", extent=extent
        )
        figure.colorbar(shown, label="value", pad=0.01)
    shape = " by ".join(map(str, matrix.shape))
    axes.set_title(printable(f"{result['key']} ({shape})"), parse_math=False)
    axes.set(xlabel="time (s)", ylabel="bin")
    png = io.BytesIO()
    figure.savefig(png, format="png")
    with Outputs() as outputs:
        outputs.listing(name).write([png.getvalue()])
        if os.path.isfile(source := parse_read(result["source"]).name):
            outputs.guard(os.stat(source), source)
