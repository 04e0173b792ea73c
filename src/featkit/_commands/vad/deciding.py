"""From a stored matrix to its decisions."""

import numpy as np

from featkit._errors import DataError, UsageError
from featkit._features.then.chain import stepped
from featkit._features.then.options import DecisionOptions, VadOptions
from featkit._features.then.programs import STEPS
from featkit._features.then.voicing import Decisions, refuse_unless_energy
from featkit._rows import Array, Rows, whole
from featkit._run.ledger import REMARK, Warnings
from featkit._run.origins import refuse_unknown_padding, settings_of
from featkit._run.run import Result, Run
from featkit._run.tables import Change, as_matrix
from featkit._tables.provenance import Provenance


def deciding(options: DecisionOptions, warnings: Warnings) -> Change:
    step = Decisions(options, options.omit_unvoiced_utts)

    def decide(result: Result) -> Array | Rows:
        key, features = result.utterance.key, as_matrix(result)
        if (unpadded := result.origin.facts and result.origin.facts.unpadded) is None:
            decisions = stepped(step.of(key, features), features)
        else:  # Padding is unvoiced, and must not pull the mean energy down.
            speech = whole(features)[:unpadded]
            decisions = whole(stepped(step.of(key, speech), speech))
            decisions = np.pad(decisions, (0, features.shape[0] - unpadded))
        if isinstance(decisions, np.ndarray) and not decisions.any():
            warnings.once(f"{REMARK}{key}", f"{key} has no voiced frame")
        return decisions

    return decide


def check_features(
    provenance: Provenance | None,
    source: str,
    options: VadOptions,
    run: Run,
    *,
    only_warns: bool = False,
) -> None:
    """Refuse features whose record shows that the thresholds do not fit their first column."""
    refuse_unknown_padding(provenance, source)
    if not (provenance and (settings := settings_of(provenance, source, run.inputs))):
        return
    steps = [link.name for link in settings.features.links]
    steps += [change.split()[0] for change in provenance.changes]
    is_changed = any(name in STEPS and STEPS[name].changes_energy for name in steps)
    try:
        refuse_unless_energy(settings.features, options, is_changed=is_changed)
    except UsageError as error:
        if not only_warns:
            raise DataError(f"{source}: {error.message}", error.hint) from None
        run.warnings.once("energy", f"{source}: {error.message}")
