"""Take one utterance's features through the steps of --then."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from featkit._errors import DataError, Filtered, located
from featkit._features.steps import Step, Stepped
from featkit._rows import BLOCK_BYTES, LONG_BYTES, Array, Rows

if TYPE_CHECKING:
    from featkit._features.then.links import Link


def through(links: "Sequence[Link]", key: str, features: Array | Rows) -> Array | Rows:
    """What is long, or becomes so, stays lazy."""
    rows = features
    for link in links:
        try:
            rows = stepped(link.step.of(key, features), rows)
        except DataError as error:
            raise error if isinstance(error, Filtered) else located(error, link.name) from None
    return rows


def stepped(step: Step, rows: Array | Rows) -> Array | Rows:
    """For a step that does not overwrite its source."""
    if rows.ndim != 2 or not rows.size:
        raise DataError(f"its shape is {rows.shape}, and not that of a matrix with frames")
    if not (count := step.count(rows.shape[0])):
        raise DataError(f"none of its {rows.shape[0]} frames is left")
    size = 4 * count * math.prod(step.width(rows.shape[1:]))
    if isinstance(rows, Rows):
        return Stepped(step, rows, max(size / BLOCK_BYTES, len(list(rows.spans()))))
    return Stepped(step, rows, size / BLOCK_BYTES) if size > LONG_BYTES else step.whole(rows)
