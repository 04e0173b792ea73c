"""From a stored matrix to its decisions."""

import numpy as np

from featkit._features.then.chain import stepped
from featkit._features.then.options import DecisionOptions
from featkit._features.then.voicing import NOT_ENERGY, Decisions
from featkit._inputs.recorded import recorded_front_end
from featkit._rows import Array, Rows
from featkit._run.ledger import REMARK, Warnings
from featkit._run.request import recorded_settings
from featkit._run.run import Result, Run
from featkit._run.tables import Change, as_matrix


def deciding(options: DecisionOptions, warnings: Warnings) -> Change:
    step = Decisions(options, options.omit_unvoiced_utts)

    def decide(result: Result) -> Array | Rows:
        key, features = result.utterance.key, as_matrix(result)
        decisions = stepped(step.of(key, features), features)
        if isinstance(decisions, np.ndarray) and not decisions.any():
            warnings.once(f"{REMARK}{key}", f"{key} has no voiced frame")
        return decisions

    return decide


def warn_of_other_features(source: str, run: Run) -> None:
    """Where a data directory or a pack tells what they are."""
    recorded = recorded_front_end(source, run.inputs)
    if settings := recorded and recorded_settings(source, recorded, run.inputs):
        features = settings.features
        if not features.starts_with_energy or any(x.changes_energy for x in features.links):
            run.warnings.once("energy", f"{source}: the decision {NOT_ENERGY}")
