"""Collating examples into a padded batch, of NumPy arrays or of torch tensors.

A batch holds whatever the user's examples hold, which is why many values here are `Any`.
"""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from featkit._engines.under_torch import is_tensor
from featkit._errors import UsageError, missing_extra_message
from featkit._options.keywords import explains_type_errors

_HINTS_FOR_MISSING_FIELDS: dict[Hashable, str] = {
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
    """Return the module `torch`, or explain how to install it."""
    try:
        import torch
    except ImportError:
        raise UsageError(missing_extra_message("making tensors or a loader", "torch")) from None
    return torch


class PaddedData(NamedTuple):
    """One field of a batch: `data`, padded on the right, and the true `lengths` of its examples.

    The lengths are whole numbers, and count along the first axis of each example.
    """

    data: Any
    lengths: Any

    @property
    def relative_lengths(self) -> Any:
        """Each length as a share of the padded length."""
        return self.lengths / max(1, self.data.shape[1])


class PaddedBatch:
    """Collates dictionaries or tuples. Pass the class, or a partial of it, as a `collate_fn`.

    The fields in `padded_keys`, which by default are all arrays, become `PaddedData`. They are
    filled with `padding_value`, or made by `padding_func(values) -> (data, lengths)`. Numbers and
    other arrays are stacked unless `stack` is false, and any other field becomes a list. The batch
    holds tensors if the examples have any, or with `tensors=True`.

    >>> import numpy as np
    >>> from featkit.training import PaddedBatch
    >>> batch = PaddedBatch([{"key": "a", "x": np.ones(2)}, {"key": "b", "x": np.ones(1)}])
    >>> batch["key"], batch["x"].data.tolist(), batch["x"].lengths.tolist()
    (['a', 'b'], [[1.0, 1.0], [1.0, 0.0]], [2, 1])
    """

    # Stored pickles hold the attributes by name. Those of earlier releases lack this one.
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
        self._is_tuple = not isinstance(examples[0], Mapping)
        self._size = len(examples)
        self._device_keys = device_keys

        if self._is_tuple:
            examples = [dict(enumerate(example)) for example in examples]
        _check_fields(examples, padded_keys)
        if isinstance(examples[0].get("sample_rate"), int):
            self._sample_rates = tuple(sorted({example["sample_rate"] for example in examples}))
        tensors = tensors or any(map(is_tensor, examples[0].values()))

        self._fields: dict[Hashable, Any] = {}
        for key, first in examples[0].items():
            values = [example[key] for example in examples]
            is_padded = _has_axes(first) if padded_keys is None else key in padded_keys
            if isinstance(first, Mapping):  # A nested example, such as the one under "mixup".
                self._fields[key] = PaddedBatch(
                    values,
                    padded_keys=padded_keys and first.keys() & padded_keys,
                    padding_value=padding_value,
                    padding_func=padding_func,
                    stack=stack,
                    tensors=tensors,
                )
            elif is_padded:
                padded = padding_func(values) if padding_func else pad(key, values, padding_value)
                self._fields[key] = PaddedData(*(map(_as_tensor, padded) if tensors else padded))
            elif stack:
                self._fields[key] = _as_tensor(_stack(values)) if tensors else _stack(values)
            else:
                self._fields[key] = values

    @classmethod
    def _with_padded(cls, examples: list[dict[str, Any]], padded: dict[str, PaddedData]) -> Self:
        """Collate examples of which some fields have been padded already."""
        placeholders = dict.fromkeys(padded)  # They keep the order of the fields.
        batch = cls([example | placeholders for example in examples])
        batch._fields |= padded.items()
        return batch

    def __getitem__(self, key: Hashable) -> Any:
        try:
            value = self._fields[key]
        except KeyError as error:
            names = ", ".join(map(str, self._fields)) or "none"
            hint = _HINTS_FOR_MISSING_FIELDS.get(key, "")
            error.add_note(f"The fields of this batch are: {names}. {hint}")
            raise
        if key == "samples" and isinstance(value, PaddedData) and is_tensor(value.data):
            # `FrontEnd.module()` reads this tag, and refuses samples at another rate than its own.
            value.data.featkit_sample_rates = self._sample_rates
        return value

    def get(self, key: Hashable, default: Any = None) -> Any:
        return self[key] if key in self._fields else default

    def __contains__(self, key: Hashable) -> bool:
        return key in self._fields

    def __iter__(self) -> Iterator[Any]:
        """Iterate as an example does: over a dictionary's keys, or over a tuple's values."""
        return iter(self._fields.values() if self._is_tuple else self._fields)

    def __len__(self) -> int:
        """The number of examples."""
        return self._size

    def keys(self) -> Collection[Hashable]:
        return self._fields.keys()

    def to(
        self, device: Any, *, keys: Collection[Hashable] | None = None, non_blocking: bool = False
    ) -> Self:
        """Move the fields in `keys` to a device, in place. By default: `device_keys`, or all."""
        keys = self._device_keys if keys is None else keys
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking), keys)

    def pin_memory(self) -> Self:
        """Pin all tensors, in place. torch's DataLoader calls this with `pin_memory=True`."""
        return self._map_tensors(lambda tensor: tensor.pin_memory())

    def _as_tensors(self) -> Self:
        return self._map_tensors(lambda tensor: tensor)

    def _map_tensors(
        self, function: Callable[[Any], Any], keys: Collection[Hashable] | None = None
    ) -> Self:
        """Replace each tensor in these fields by `function(tensor)`. Arrays become tensors too."""

        def mapped(value: Any) -> Any:
            if isinstance(value, PaddedBatch):
                return value._map_tensors(function)
            if isinstance(value, PaddedData):
                return PaddedData(*map(mapped, value))
            if isinstance(value, list):
                return list(map(mapped, value))
            if is_tensor(value) or is_numeric_array(value):
                return function(_as_tensor(value))
            return value

        for key in self._fields.keys() if keys is None else self._fields.keys() & keys:
            self._fields[key] = mapped(self._fields[key])
        return self


def _check_fields(
    examples: Sequence[Mapping[Hashable, Any]], padded_keys: Collection[Hashable] | None
) -> None:
    fields = examples[0].keys()
    for example in examples:
        if unmatched := example.keys() ^ fields:
            raise UsageError(f"only some examples of this batch have the field {unmatched.pop()}")
    if missing := set(padded_keys or ()) - fields:
        raise UsageError(f"there is no field {missing.pop()} to pad")


def is_numeric_array(value: object) -> bool:
    """Whether this is a NumPy array of a type that a tensor can hold."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiubc"


def _has_axes(value: Any) -> bool:
    return (is_tensor(value) or is_numeric_array(value)) and value.ndim > 0


def _as_tensor(value: Any) -> Any:
    """Wrap a numeric array in a tensor, with no copy. Anything else is returned as it is."""
    return import_torch().from_numpy(value) if is_numeric_array(value) else value


def _stack(values: list[Any]) -> Any:
    """Join numbers, or arrays of one shape, along a new first axis. Other values stay a list."""
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        return np.array(values)
    are_arrays = all(map(is_tensor, values)) or all(map(is_numeric_array, values))
    if are_arrays and len({value.shape for value in values}) == 1:
        return import_torch().stack(values) if is_tensor(values[0]) else np.stack(values)
    return values


def pad(
    key: Hashable, values: list[Any], fill: float, allocate: Callable[..., Any] = np.empty
) -> PaddedData:
    """Pad the values of the field `key` on the right of every axis, to the largest of them.

    `allocate(shape, dtype)` makes the result, unless the values are tensors. A `fill` such as
    -inf, which is meant for the features, becomes 0 in a field of integers.
    """
    values = [value if is_tensor(value) else np.asarray(value) for value in values]
    if len({value.ndim for value in values}) > 1 or not values[0].ndim:
        raise UsageError(f"{key} cannot be padded: its values need one rank, of at least 1")
    sizes_by_axis = zip(*(value.shape for value in values), strict=True)
    shape = (len(values), *map(max, sizes_by_axis))

    if is_tensor(values[0]):
        dtype = functools.reduce(import_torch().promote_types, {value.dtype for value in values})
        is_float = dtype.is_floating_point
        data = values[0].new_empty(shape, dtype=dtype)
    else:
        # NumPy makes float64 of an empty list, which must not turn integers into floats.
        dtypes = {value.dtype for value in values if value.size} or {values[0].dtype}
        dtype = np.result_type(*dtypes)
        is_float = dtype.kind == "f"
        data = allocate(shape, dtype)
    if not (is_float or math.isfinite(fill)):
        fill = 0

    for row, value in zip(data, values, strict=True):
        is_full_width = value.shape[1:] == shape[2:]
        row[len(value) if is_full_width else 0 :] = fill
        row[tuple(map(slice, value.shape))] = value
    return PaddedData(data, np.array([len(value) for value in values], np.int64))
