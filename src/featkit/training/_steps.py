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


class _Labelled(str):
    """A key, with its record's label."""

    label: Any


class _ByKeyOrLabel:
    def __init__(self, table: Table) -> None:
        self.entry, self.sound_entries = table.entry, table.sound_entries
        self.names, self.checksum = table.names, table.checksum

    def owner(self, key: Any) -> str:
        for owner in (key, key.label) if isinstance(key.label, str) else (key,):
            try:
                self.entry(owner)
            except DataError as error:
                cause = skippable(error).message
            else:
                return str(owner)
        raise DataError(cause, "Statistics by speaker need the speakers as labels.")


class _Statistics(StepFiles):
    def table(self, name: str, utt2spk: str) -> Any:
        found: Any = super().table(name, utt2spk)
        return _ByKeyOrLabel(found) if hasattr(found, "owner") else found


class Steps:
    """It is false if there are none."""

    def __init__(self, options: DatasetOptions, inputs: Inputs) -> None:
        policy = Policy(allow_commands=options.allow_commands)
        texts: Any = convert(ThenOptions.fields()["then"], options.then)
        if options.cmvn is not None:
            program, name = ApplyCmvn(norm_vars=options.norm_vars), os.fspath(options.cmvn)
            texts = link(program, [name], _Statistics(inputs, policy)), *texts
        self._links = linked(texts, StepFiles(inputs, policy))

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
        (labelled := _Labelled(key)).label = label
        try:
            return whole(through(self._links, labelled, matrix))
        except DataError as error:
            raise DataError(*located(skippable(error), key).args) from None

    def counts(self, frames: Numbers) -> Numbers:
        """What so many frames become. A step that picks frames by their values may leave fewer."""

        def count(frames: int) -> int:
            for own in self._links:
                frames = frames and own.step.count(frames)
            return frames

        return each_count(count, frames) if self._links else frames
