"""What a step is, and the ways to run one.

A step maps rows to rows, where a row is a sample or a frame. It says once how to compute any range
of its output, and which rows of its source that needs. That one declaration serves three uses,
which all give the same bits:

- a short utterance in memory: `Step.whole`;
- a long one, a block at a time on many threads: `SteppedRows`;
- a stream, as its audio arrives: `Step.flow`.

A step's torch form imports torch inside the method, so that the CPU path never does.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np

from featkit._errors import DataError, Filtered, with_location
from featkit._options.declare import Options, option
from featkit._rows import (
    BLOCK_BYTES,
    LONG_BYTES,
    Array,
    OrderedMap,
    Rows,
    Span,
    read_blocks,
    read_rows,
    split_into_spans,
)

if TYPE_CHECKING:
    from torch import Tensor

# A batch in torch: the values as (clips, time) or (clips, time, columns), and each clip's length.
Padded = tuple["Tensor", "Tensor"]
# A step's `torch_constants`, as tensors on the batch's device.
Constants = Mapping[str, "Tensor"]

# Reading a gap of so many rows costs less than another read of a long source.
_SMALL_GAP_ROWS = 4096


class StreamStage(Protocol):
    """A step, or an engine, at work on one stream."""

    def push(self, rows: Array, is_last: bool) -> Array:
        """Take the next rows, and give those of the result that have become certain."""


class Step:
    """A function from rows to rows. By default, row i comes from row i and is as wide.

    A subclass writes `read`, and overrides whatever else differs. One that must first see all of
    its source writes `fitted` instead, and one that depends on the utterance writes
    `for_utterance`. A step of --then must not modify what it reads.

    Steps that are dataclasses turn off `repr` and `eq`: each generated method slows every start.
    """

    # If the step must see all rows before it gives any, the name of the option that asks for it,
    # such as "subtract_mean". A front end with such a step cannot stream, and its error says why.
    non_streaming_option = ""
    # Rows of the source for each row of the result: 3 for a step that keeps every third frame.
    pace = 1.0
    # Whether the number of rows in the result follows from that in the source alone. It does not
    # for select-voiced-frames, which keeps other frames in each utterance. `count` is then only an
    # upper bound, until `for_utterance` has given the step for one utterance.
    is_counted = True

    def for_utterance(self, key: str, features: Array | Rows) -> "Step":
        """The step for one utterance, whose `features` have been through no step of --then yet."""
        return self

    def fitted(self, source: Iterable[Array]) -> "Step":
        """The step to `read` from, after any pass over all the blocks of the source."""
        return self

    def count(self, rows: int) -> int:
        """The number of rows that a source of so many gives."""
        return rows

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a row, from that of a row of the source. Raises DataError if it is unfit."""
        return shape

    def ready(self, rows: int) -> int:
        """In a stream: how many rows are certain once so many of the source have come."""
        return self.count(rows)

    def first_needed(self, row: int) -> int:
        """In a stream: the first row of the source that is read for `row` or any later one."""
        return row

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        """Compute these rows of the result, at least one, as float32.

        A step of --then must not modify what it reads, nor must a step on samples. Only a
        pipeline's `frame_steps` may work in place.
        """
        raise NotImplementedError

    def whole(self, source: Array) -> Array:
        """Compute the whole result for a source that is in memory."""
        fitted = self.fitted([source])
        if fitted is not self:
            return fitted.whole(source)
        return self.read(source, 0, self.count(len(source)))

    def flow(self) -> StreamStage:
        """Start the step on a new stream."""
        return _StreamBuffer(self)

    def torch_constants(self) -> dict[str, Array]:
        """The arrays that `on_tensors` needs. They become buffers, which move with a model."""
        return {}

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        """The step in torch, on a batch that is padded with zeros. A step need not have this form.

        The result may hold anything after each clip's end. So that it can be exported and
        compiled, no shape may depend on a value, and no branch on a length.
        """
        raise NotImplementedError

    @property
    def has_torch_form(self) -> bool:
        return type(self).on_tensors is not Step.on_tensors


class StepProgram(Options):
    """One of Kaldi's programs as a step of --then: its name, its options and its argument.

    A subclass is an `option_group`, and its docstring is its help under `featkit kaldi`.
    """

    name: ClassVar[str]
    # The one argument that it takes besides its input and output, as --help shows it, or "".
    # Square brackets make it optional.
    argument: ClassVar[str] = ""
    # Whether the argument is a table of decisions for each frame, and so never one matrix for all.
    argument_is_vad: ClassVar[bool] = False
    # Whether it changes the first column, so that compute-vad's thresholds no longer fit.
    changes_energy: ClassVar[bool] = False
    # Whether --utt2spk is an error when the argument is one matrix. If not, it is ignored there.
    utt2spk_needs_table: ClassVar[bool] = True
    # A program that can take a table by speaker declares this with `utt2spk_option`.
    utt2spk = ""

    @property
    def opens_argument(self) -> bool:
        """Whether the argument names a matrix or a table. If not, `step` gets the word itself."""
        return True

    def for_matrix(self, matrix: Array) -> Self:
        """The program with any options that this one matrix for all utterances implies."""
        return self

    def step(self, argument: Any) -> Step:
        """Make the step from the argument: a matrix, one entry of a table, a word, or None."""
        raise NotImplementedError


def utt2spk_option() -> str:
    return option("", "Each utterance's speaker, for a table by speaker.")


class NamedStep(Protocol):
    """A step of --then with its program's name, as `parsing.ParsedStep` is."""

    name: str
    step: Step


def apply_steps(
    steps: Sequence[NamedStep], key: str, features: Array | Rows, rows: Array | Rows | None = None
) -> Array | Rows:
    """Take one utterance through steps of --then. An error names the step that raised it.

    If the `features` have been through earlier steps, `rows` is what those gave.
    """
    if rows is None:
        rows = features
    for named in steps:
        try:
            rows = apply_step(named.step.for_utterance(key, features), rows)
        except Filtered:
            raise
        except DataError as error:
            raise with_location(error, named.name) from None
    return rows


def apply_step(step: Step, rows: Array | Rows) -> Array | Rows:
    """Apply a step that does not overwrite its source. What is long, or becomes so, stays lazy."""
    if rows.ndim != 2 or not rows.size:
        raise DataError(f"its shape is {rows.shape}, and not that of a matrix with frames")
    count = step.count(rows.shape[0])
    if not count:
        raise DataError(f"none of its {rows.shape[0]} frames is left")
    size = 4 * count * math.prod(step.row_shape(rows.shape[1:]))
    if isinstance(rows, Rows):
        return SteppedRows(step, rows, max(size / BLOCK_BYTES, len(list(rows.spans()))))
    if size > LONG_BYTES:
        return SteppedRows(step, rows, size / BLOCK_BYTES)
    return step.whole(rows)


class SteppedRows(Rows):
    """The result of a step on a long source, computed as it is read, in `block_count` blocks."""

    dtype = np.dtype(np.float32)

    def __init__(self, step: Step, source: Array | Rows, block_count: float) -> None:
        self._step = step
        self._source = source
        self._block_count = block_count
        self.shape = step.count(source.shape[0]), *step.row_shape(source.shape[1:])

    def prepare(self, each: OrderedMap) -> None:
        if isinstance(self._source, Rows):
            self._source.prepare(each)
        self._step = self._step.fitted(read_blocks(self._source, each))

    def read(self, first: int, stop: int) -> Array:
        return self._step.read(self._source, first, stop)

    def spans(self) -> Iterator[Span]:
        return split_into_spans(self.shape[0], int(self.shape[0] / self._block_count))

    @property
    def is_long(self) -> bool:
        return True


class _StreamBuffer(Rows):
    """The `StreamStage` of an ordinary step.

    To the step it is the source, as far as that has come. It keeps only the rows that the step
    will still read.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, step: Step) -> None:
        self._step = step
        self._rows_given = 0
        self._kept: Array | None = None
        self._first_kept = 0  # the number of that array's first row in the source

    def read(self, first: int, stop: int) -> Array:
        assert self._kept is not None and first >= self._first_kept
        return self._kept[first - self._first_kept : stop - self._first_kept].copy()

    def push(self, rows: Array, is_last: bool) -> Array:
        step = self._step
        self._kept = rows if self._kept is None else np.concatenate([self._kept, rows])
        count = self._first_kept + len(self._kept)
        self.shape = count, *rows.shape[1:]

        stop = 0
        if count:
            stop = step.count(count) if is_last else step.ready(count)
        if stop > self._rows_given:
            result = step.read(self, self._rows_given, stop)
            self._rows_given = stop
        else:
            result = np.empty((0, *step.row_shape(rows.shape[1:])), np.float32)

        first_needed = min(max(self._first_kept, step.first_needed(self._rows_given)), count)
        self._kept = self._kept[first_needed - self._first_kept :].copy()
        self._first_kept = first_needed
        return result


# What steps share for reading their source.


def take_rows(source: Array | Rows, places: Array) -> Array:
    """A new array of the rows at these `places`, which are in order. Wide gaps are not read."""
    low, high = int(places[0]), int(places[-1]) + 1
    if isinstance(source, Rows) and high - low > 2 * len(places) + _SMALL_GAP_ROWS:
        return np.concatenate([take_rows(source, half) for half in np.array_split(places, 2)])
    return read_rows(source, low, high).take(places - low, axis=0)


def read_with_repeated_ends(source: Array | Rows, first: int, stop: int) -> Array:
    """A new array of these rows, where a row beyond either end is that end's row again."""
    count = source.shape[0]
    low = min(max(0, first), count - 1)
    inside = read_rows(source, low, max(low + 1, min(count, stop)))
    before_start = max(0, -first)
    after_end = before_start + len(inside)
    rows = np.empty((stop - first, *inside.shape[1:]), inside.dtype)
    rows[:before_start] = inside[0]
    rows[before_start:after_end] = inside[: max(0, len(rows) - before_start)]
    rows[after_end:] = inside[-1]
    return rows


def read_with_fill(source: Array | Rows, first: int, stop: int, fill: Array | float = 0) -> Array:
    """These rows, where a row beyond the end is `fill`."""
    count = source.shape[0]
    if stop <= count:
        return read_rows(source, first, stop)
    rows = np.empty((stop - first, *source.shape[1:]), source.dtype)
    inside = max(0, count - first)
    if inside:
        rows[:inside] = read_rows(source, first, count)
    rows[inside:] = fill
    return rows


# What the torch forms share.


def fill_padding(values: "Tensor", lengths: "Tensor", fill: float = 0) -> "Tensor":
    """The batch with `fill` after the end of each clip."""
    import torch

    is_padding = torch.arange(values.shape[1], device=values.device) >= lengths[:, None]
    return values.masked_fill(is_padding if values.dim() == 2 else is_padding[..., None], fill)


def gather_frames(features: "Tensor", places: "Tensor") -> "Tensor":
    """For each clip, the frames at that clip's row of `places`."""
    import torch

    clips = torch.arange(features.shape[0], device=features.device)
    return features[clips[:, None], places]
