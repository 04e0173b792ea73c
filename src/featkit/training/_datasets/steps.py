"""The lengths of a million records, from a function that takes one."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from featkit._errors import DataError, raise_unless_skippable, with_location
from featkit._frontend.options import ThenOptions
from featkit._frontend.steps.chain import apply_steps
from featkit._frontend.steps.files import StepFiles
from featkit._frontend.steps.parsing import ApplyCmvn, StepTable, build_step, parse_steps
from featkit._io.inputs import Inputs
from featkit._options.declare import parse_option_value
from featkit._rows import Array, read_whole
from featkit._tables.formats.registry import ReadPolicy
from featkit.training._datasets.options import DatasetOptions
from featkit.training._datasets.selection import Numbers


def each_count(count: Callable[[int], int], lengths: Numbers) -> Numbers:
    """`count` never falls as its argument rises, so it is called only to find where it steps."""
    if not len(lengths):
        return lengths
    values = np.sort(lengths)
    values = values[np.flatnonzero(np.diff(values, prepend=values[0] - 1))]
    edges, levels = [0], [count(int(values[0]))]
    spans = [(0, len(values) - 1, count(int(values[-1])))]
    while spans:
        low, high, level = spans.pop()
        if level != levels[-1] and high - low == 1:
            edges.append(high)
            levels.append(level)
        elif level != levels[-1]:
            middle = (low + high) // 2
            spans += (middle, high, level), (low, middle, count(int(values[middle])))
    return np.array(levels, np.int64)[np.searchsorted(values[edges], lengths, "right") - 1]


# MERGED: A dataset's `cmvn` and `then`, which are the steps of --then.


def _owner(statistics: StepTable, key: str, label: Any) -> str:
    for owner in (key, label) if isinstance(label, str) else (key,):
        try:
            statistics.entry(owner)
        except DataError as error:
            cause = raise_unless_skippable(error).message
        else:
            return owner
    raise DataError(cause, "Statistics by speaker need the speakers as labels.")


class DatasetSteps:
    """It is false if there are none."""

    def __init__(self, options: DatasetOptions, inputs: Inputs) -> None:
        policy = ReadPolicy(allow_commands=options.allow_commands)
        texts: Any = parse_option_value(ThenOptions.fields()["then"], options.then)
        files = StepFiles(inputs, policy)
        if options.cmvn is not None:
            program, name = ApplyCmvn(norm_vars=options.norm_vars), os.fspath(options.cmvn)
            texts = build_step(program, [name], files), *texts
        self._links = parse_steps(texts, files)
        self._statistics = None if options.cmvn is None else self._links[0].table

    def __bool__(self) -> bool:
        return bool(self._links)

    def record(self) -> str:
        """It changes if any of their files does."""
        return "".join(own.record for own in self._links)

    def check(self, columns: int) -> None:
        for own in self._links:
            columns = own.columns(columns)

    def __call__(self, key: str, label: Any, matrix: Array) -> Array:
        if not self._links:
            return matrix
        try:
            first = _owner(self._statistics, key, label) if self._statistics else key
            rows = apply_steps(self._links[:1], first, matrix)
            return read_whole(apply_steps(self._links[1:], key, matrix, rows))
        except DataError as error:
            raise DataError(*with_location(raise_unless_skippable(error), key).args) from None

    def counts(self, frames: Numbers) -> Numbers:
        """What so many frames become. A step that picks frames by their values may leave fewer."""

        def count(frames: int) -> int:
            for own in self._links:
                frames = frames and own.step.count(frames)
            return frames

        return each_count(count, frames) if self._links else frames
