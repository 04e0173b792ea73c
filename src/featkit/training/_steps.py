"""A dataset's `cmvn` and `then`, which are the steps of --then."""

import os
from typing import Any

from featkit._errors import DataError, located, skippable
from featkit._features.options import ThenOptions
from featkit._features.then.chain import through
from featkit._features.then.links import Table, link, linked
from featkit._features.then.programs import ApplyCmvn
from featkit._options.declare import convert
from featkit._rows import Array, whole
from featkit._run.then import StepFiles
from featkit._streams.inputs import Inputs
from featkit._tables.values import Policy
from featkit.training._counts import each_count
from featkit.training._options import DatasetOptions
from featkit.training._selection import Numbers


def _owner(statistics: Table, key: str, label: Any) -> str:
    for owner in (key, label) if isinstance(label, str) else (key,):
        try:
            statistics.entry(owner)
        except DataError as error:
            cause = skippable(error).message
        else:
            return owner
    raise DataError(cause, "Statistics by speaker need the speakers as labels.")


class Steps:
    """It is false if there are none."""

    def __init__(self, options: DatasetOptions, inputs: Inputs) -> None:
        policy = Policy(allow_commands=options.allow_commands)
        texts: Any = convert(ThenOptions.fields()["then"], options.then)
        files = StepFiles(inputs, policy)
        if options.cmvn is not None:
            program, name = ApplyCmvn(norm_vars=options.norm_vars), os.fspath(options.cmvn)
            texts = link(program, [name], files), *texts
        self._links = linked(texts, files)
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
            rows = through(self._links[:1], first, matrix)
            return whole(through(self._links[1:], key, matrix, rows))
        except DataError as error:
            raise DataError(*located(skippable(error), key).args) from None

    def counts(self, frames: Numbers) -> Numbers:
        """What so many frames become. A step that picks frames by their values may leave fewer."""

        def count(frames: int) -> int:
            for own in self._links:
                frames = frames and own.step.count(frames)
            return frames

        return each_count(count, frames) if self._links else frames
