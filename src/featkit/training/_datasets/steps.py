"""A dataset's `cmvn` and `then`: the steps of `--then`, applied to each record's features."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from featkit._errors import DataError, raise_unless_skippable, with_location
from featkit._frontend.options import ThenOptions
from featkit._frontend.steps.base import apply_steps
from featkit._frontend.steps.cmvn import ApplyCmvn
from featkit._frontend.steps.files import StepFiles
from featkit._frontend.steps.parsing import StepTable, build_step, parse_steps
from featkit._io.inputs import Inputs
from featkit._options.declare import parse_option_value
from featkit._rows import Array, read_whole
from featkit._tables.formats.base import ReadPolicy
from featkit.training._datasets.options import DatasetOptions
from featkit.training._datasets.selection import Int64s


class DatasetSteps:
    """The steps after loading: any CMVN, and then those of `then`. False if there are none."""

    def __init__(self, options: DatasetOptions, inputs: Inputs) -> None:
        files = StepFiles(inputs, ReadPolicy(allow_commands=options.allow_commands))
        steps: Any = parse_option_value(ThenOptions.fields()["then"], options.then)
        self._cmvn_table: StepTable | None = None
        if options.cmvn is not None:
            program = ApplyCmvn(norm_vars=options.norm_vars)
            cmvn = build_step(program, [os.fspath(options.cmvn)], files)
            self._cmvn_table = cmvn.table  # None for global statistics
            steps = cmvn, *steps
        self._steps = parse_steps(steps, files)

    def __bool__(self) -> bool:
        return bool(self._steps)

    def description(self) -> str:
        """A text that changes with the steps and with the files that they read."""
        return "".join(step.record for step in self._steps)

    def check_columns(self, columns: int) -> None:
        """Refuse steps that do not fit features of this width, before any record is loaded."""
        for step in self._steps:
            columns = step.columns(columns)

    def apply(self, key: str, label: object, features: Array) -> Array:
        """Apply the steps to one record. Its label is the speaker, for statistics by speaker."""
        if not self._steps:
            return features
        try:
            first_key = _cmvn_key(self._cmvn_table, key, label) if self._cmvn_table else key
            after_first = apply_steps(self._steps[:1], first_key, features)
            return read_whole(apply_steps(self._steps[1:], key, features, after_first))
        except DataError as error:
            located = with_location(raise_unless_skippable(error), key)
            raise DataError(located.message, located.hint) from None

    def lengths(self, frames: Int64s) -> Int64s:
        """Return what these lengths become. A step that picks frames by value may leave fewer."""

        def length_after_steps(length: int) -> int:
            for parsed in self._steps:
                length = parsed.step.count(length) if length else 0
            return length

        return map_monotonic(length_after_steps, frames) if self._steps else frames


def _cmvn_key(statistics: StepTable, key: str, label: object) -> str:
    """Return the key of a record's statistics: the record's own key, or else its label."""
    for candidate in (key, label) if isinstance(label, str) else (key,):
        try:
            statistics.entry(candidate)
        except DataError as error:
            cause = raise_unless_skippable(error).message
        else:
            return candidate
    raise DataError(cause, "Statistics by speaker need the speakers as labels.")


def map_monotonic(function: Callable[[int], int], lengths: Int64s) -> Int64s:
    """Return `[function(n) for n in lengths]`, quickly even for a million lengths.

    The function must never fall as its argument rises, as is true of a count of frames. It is then
    a staircase, and is called only to find the edges of the stairs by bisection.
    """
    if not len(lengths):
        return lengths
    ordered = np.sort(lengths)
    distinct = ordered[np.flatnonzero(np.diff(ordered, prepend=ordered[0] - 1))]

    stair_starts = [0]  # places in `distinct`
    stair_values = [function(int(distinct[0]))]
    # The spans of `distinct` that are still to be searched, the leftmost on top. Each has the
    # function's value at its high end. The value at its low end is that of the latest stair.
    spans = [(0, len(distinct) - 1, function(int(distinct[-1])))]
    while spans:
        low, high, high_value = spans.pop()
        if high_value == stair_values[-1]:
            continue
        if high - low == 1:
            stair_starts.append(high)
            stair_values.append(high_value)
        else:
            middle = (low + high) // 2
            spans.append((middle, high, high_value))
            spans.append((low, middle, function(int(distinct[middle]))))

    stairs = np.searchsorted(distinct[stair_starts], lengths, "right") - 1
    return np.array(stair_values, np.int64)[stairs]
