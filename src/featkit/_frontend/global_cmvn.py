"""`--global-cmvn`: folding a corpus's mean and variance into a front end.

The statistics become numbers among the front end's options. Its config then holds them, and needs
no other file.
"""

from dataclasses import replace

import numpy as np

from featkit._errors import DataError, UsageError, with_location
from featkit._frontend.kinds import FeatureOptions, PitchOptions
from featkit._frontend.steps.cmvn_statistics import mean_and_scale
from featkit._io.inputs import Inputs
from featkit._io.text import InputProblems
from featkit._options.declare import NumberList
from featkit._rows import Array
from featkit._tables.access import TableAccess
from featkit._tables.catalog import TableEntry
from featkit._tables.formats.base import ReadPolicy
from featkit._tables.readers import open_statistics


def with_global_cmvn(features: FeatureOptions, path: str, inputs: Inputs) -> FeatureOptions:
    """Return options whose features are normalised by the statistics in this file."""
    entry = open_statistics(path, TableAccess(ReadPolicy(), inputs, InputProblems()))
    if not isinstance(entry, TableEntry):
        cause = f"{path} is a table, not global statistics"
        raise UsageError(cause, "Apply it with convert --cmvn.")
    statistics = entry.read()
    try:
        mean, scale = mean_and_scale(statistics, variances=True)
        if len(mean) != features.columns:
            raise DataError(f"it has {len(mean)} columns, and the features {features.columns}")
    except DataError as error:
        raise with_location(error, path) from None

    if isinstance(features, PitchOptions) or features.then or features.with_pitch:
        # --value-shift and --value-scale would come too early for these, so add a last step.
        from featkit._frontend.steps.parsing import matrix_as_text

        last_step = f"apply-cmvn --norm-vars {matrix_as_text(statistics)}"
        return replace(features, then=(*features.then, last_step))

    # ((x + shift) * old_scale - mean) * scale is (x + shift - mean / old_scale) * old_scale * scale
    old_scale = np.array(features.value_scale)
    shift = np.array(features.value_shift) - mean / np.where(old_scale, old_scale, 1)
    return replace(
        features, value_shift=_short_decimals(shift), value_scale=_short_decimals(old_scale * scale)
    )


def _short_decimals(values: Array) -> NumberList:
    """Round to the fewest digits that give the same float32, since these go into configs."""
    return tuple(float(text) for text in values.astype(np.float32).astype(str))
