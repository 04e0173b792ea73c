"""From a stored matrix to its decisions."""

import numpy as np

from featkit._features.then.chain import stepped
from featkit._features.then.options import DecisionOptions
from featkit._features.then.voicing import Decisions
from featkit._rows import Array, Rows
from featkit._run.ledger import REMARK, Warnings
from featkit._run.run import Result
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
