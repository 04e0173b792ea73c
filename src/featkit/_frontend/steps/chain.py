"""Take one utterance's features through the steps of --then."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from featkit._errors import DataError, Filtered, with_location
from featkit._frontend.steps.base import Step, SteppedRows
from featkit._rows import BLOCK_BYTES, LONG_BYTES, Array, Rows

if TYPE_CHECKING:
    from featkit._frontend.steps.parsing import ParsedStep


def apply_steps(
    links: "Sequence[ParsedStep]",
    key: str,
    features: Array | Rows,
    rows: Array | Rows | None = None,
) -> Array | Rows:
    """What is long, or becomes so, stays lazy. `rows` are the features after an earlier step."""
    rows = features if rows is None else rows
    for link in links:
        try:
            rows = apply_step(link.step.of(key, features), rows)
        except DataError as error:
            raise (
                error if isinstance(error, Filtered) else with_location(error, link.name)
            ) from None
    return rows


def apply_step(step: Step, rows: Array | Rows) -> Array | Rows:
    """For a step that does not overwrite its source."""
    if rows.ndim != 2 or not rows.size:
        raise DataError(f"its shape is {rows.shape}, and not that of a matrix with frames")
    if not (count := step.count(rows.shape[0])):
        raise DataError(f"none of its {rows.shape[0]} frames is left")
    size = 4 * count * math.prod(step.width(rows.shape[1:]))
    if isinstance(rows, Rows):
        return SteppedRows(step, rows, max(size / BLOCK_BYTES, len(list(rows.spans()))))
    return SteppedRows(step, rows, size / BLOCK_BYTES) if size > LONG_BYTES else step.whole(rows)
