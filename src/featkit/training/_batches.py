"""Collating examples into padded batches, of arrays or of tensors."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from featkit._engines.under_torch import is_tensor
from featkit._errors import UsageError, missing_extra_message
from featkit._options.keywords import explains_type_errors

_WHY_ABSENT: dict[Hashable, str] = {
    **dict.fromkeys(
        ("word_ids", "word_ids_next"),
        "Ids of words need text, the mode train or valid, and a vocabulary. In the mode valid, "
        "give the training set's as vocab=, which may name its pack.",
    ),
    **dict.fromkeys(
        ("feats", "samples", "key", "text"),
        "transformers' Trainer drops fields unless it is given remove_unused_columns=False.",
    ),
}


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise UsageError(missing_extra_message("making tensors or a loader", "torch")) from None
    return torch


class PaddedData(NamedTuple):
    """`data` is padded on the right. `lengths` are whole numbers, along the first axis of each."""

    data: Any
    lengths: Any

    @property
    def relative_lengths(self) -> Any:
        """Each length as a share of the padded one."""
        return self.lengths / max(1, self.data.shape[1])


class PaddedBatch:
    """Collates dictionaries or tuples. Pass the class, or a partial of it, as a `collate_fn`.

    Arrays, or else the `padded_keys`, become PaddedData, filled with `padding_value` or made by
    `padding_func(values) -> (data, lengths)`. Numbers and other arrays are stacked unless `stack`
    is false, and the rest is listed. It holds tensors if it is given any, or with `tensors`.

    >>> import numpy as np
    >>> from featkit.training import PaddedBatch
    >>> batch = PaddedBatch([{"key": "a", "x": np.ones(2)}, {"key": "b", "x": np.ones(1)}])
    >>> batch["key"], batch["x"].data.tolist(), batch["x"].lengths.tolist()
    (['a', 'b'], [[1.0, 1.0], [1.0, 0.0]], [2, 1])
    """

    _sample_rates: tuple[int, ...] = ()

    @explains_type_errors
    def __init__(
        self,
        examples: Sequence[Any],
        *,
        padded_keys: Collection[Hashable] | None = None,
        device_keys: Collection[Hashable] | None = None,
        padding_value: float = 0,
        padding_func: Callable[[list[Any]], tuple[Any, Any]] | None = None,
        stack: bool = True,
        tensors: bool = False,
    ) -> None:
        if not examples or not isinstance(examples[0], Mapping | tuple | list):
            raise UsageError("a batch is made of one or more dictionaries or tuples")
        self._is_tuple, self._size = not isinstance(examples[0], Mapping), len(examples)
        self._device_keys = device_keys
        rows: list[Any] = [dict(enumerate(x)) if self._is_tuple else x for x in examples]
        for row in rows:
            if odd := row.keys() ^ rows[0].keys():
                raise UsageError(f"only some examples of this batch have the field {odd.pop()}")
        for key in set(padded_keys or ()) - rows[0].keys():
            raise UsageError(f"there is no field {key} to pad")
        if isinstance(rows[0].get("sample_rate"), int):
            self._sample_rates = tuple(sorted({row["sample_rate"] for row in rows}))
        tensors = tensors or any(map(is_tensor, rows[0].values()))
        self._fields: dict[Hashable, Any] = {}
        for key in rows[0]:
            values = [row[key] for row in rows]
            is_array = (is_tensor(values[0]) or _is_numeric(values[0])) and values[0].ndim > 0
            if isinstance(values[0], Mapping):  # Such as the record under "mixup".
                same: dict[str, Any] = {
                    "padding_value": padding_value,
                    "padding_func": padding_func,
                    "stack": stack,
                }
                result: Any = PaddedBatch(
                    values,
                    padded_keys=padded_keys and values[0].keys() & padded_keys,
                    tensors=tensors,
                    **same,
                )
            elif is_array if padded_keys is None else key in padded_keys:
                pair = padding_func(values) if padding_func else pad(key, values, padding_value)
                result = PaddedData(*(_converted(part, tensors) for part in pair))
            else:
                result = _converted(_stacked(values), tensors) if stack else values
            self._fields[key] = result

    def __getitem__(self, key: Hashable) -> Any:
        try:
            value = self._fields[key]
        except KeyError as error:
            names = ", ".join(map(str, self._fields)) or "none"
            error.add_note(f"The fields of this batch are: {names}. {_WHY_ABSENT.get(key, '')}")
            raise
        if key == "samples" and isinstance(value, PaddedData) and is_tensor(value.data):
            value.data.featkit_sample_rates = self._sample_rates  # A front end's module checks it.
        return value

    def get(self, key: Hashable, default: Any = None) -> Any:
        return self[key] if key in self._fields else default

    def __contains__(self, key: Hashable) -> bool:
        return key in self._fields

    def __iter__(self) -> Iterator[Any]:
        """Like its examples: a dictionary's keys, or a tuple's values."""
        return iter(self._fields.values() if self._is_tuple else self._fields)

    def __len__(self) -> int:
        """The number of examples."""
        return self._size

    def keys(self) -> Collection[Hashable]:
        return self._fields.keys()

    def to(
        self, device: Any, *, keys: Collection[Hashable] | None = None, non_blocking: bool = False
    ) -> Self:
        """Move the tensors, or those of `keys` or of `device_keys`, in place."""
        keys = self._device_keys if keys is None else keys
        return self._change(lambda tensor: tensor.to(device, non_blocking=non_blocking), keys)

    def pin_memory(self) -> Self:
        return self._change(lambda tensor: tensor.pin_memory(), None)

    @classmethod
    def _with_padded(cls, examples: list[dict[str, Any]], padded: dict[str, PaddedData]) -> Self:
        batch = cls([example | dict.fromkeys(padded) for example in examples])
        batch._fields |= padded.items()
        return batch

    def _as_tensors(self) -> Self:
        return self._change(lambda tensor: tensor, None)

    def _change(self, change: Callable[[Any], Any], keys: Collection[Hashable] | None) -> Self:
        def changed(value: Any) -> Any:
            if isinstance(value, PaddedBatch):
                return value._change(change, None)
            if isinstance(value, PaddedData):
                return PaddedData(*map(changed, value))
            if isinstance(value, list):
                return list(map(changed, value))
            return (
                change(_converted(value, True)) if is_tensor(value) or _is_numeric(value) else value
            )

        for key in self._fields.keys() if keys is None else self._fields.keys() & keys:
            self._fields[key] = changed(self._fields[key])
        return self


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiubc"


def _converted(value: Any, tensors: bool) -> Any:
    return import_torch().from_numpy(value) if tensors and _is_numeric(value) else value


def _stacked(values: list[Any]) -> Any:
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        return np.array(values)
    are_arrays = all(map(is_tensor, values)) or all(map(_is_numeric, values))
    if are_arrays and len({value.shape for value in values}) == 1:
        return (import_torch() if is_tensor(values[0]) else np).stack(values)
    return values


def pad(
    key: Hashable, values: list[Any], fill: float, empty: Callable[..., Any] = np.empty
) -> tuple[Any, Any]:
    values = [value if is_tensor(value) else np.asarray(value) for value in values]
    if len({value.ndim for value in values}) > 1 or not values[0].ndim:
        raise UsageError(f"{key} cannot be padded: its values need one rank, of at least 1")
    shape = (len(values), *map(max, zip(*(value.shape for value in values), strict=True)))
    if is_tensor(values[0]):
        kind = functools.reduce(import_torch().promote_types, {value.dtype for value in values})
        fill = fill if kind.is_floating_point or math.isfinite(fill) else 0
        data = values[0].new_empty(shape, dtype=kind)
    else:
        # An empty list has no type of its own.
        dtype = np.result_type(
            *{value.dtype for value in values if value.size} or {values[0].dtype}
        )
        fill = fill if dtype.kind == "f" or math.isfinite(fill) else 0
        data = empty(shape, dtype)
    for row, value in zip(data, values, strict=True):
        row[len(value) if value.shape[1:] == shape[2:] else 0 :] = fill
        row[tuple(map(slice, value.shape))] = value
    return data, np.array([len(value) for value in values], np.int64)
