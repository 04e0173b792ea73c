"""From a stored matrix to its decisions."""

import numpy as np

from featkit._errors import DataError
from featkit._features.then.chain import stepped
from featkit._features.then.options import DecisionOptions
from featkit._features.then.programs import STEPS
from featkit._features.then.voicing import NOT_ENERGY, Decisions
from featkit._inputs.recorded import Recorded
from featkit._rows import Array, Rows, whole
from featkit._run.ledger import REMARK, Warnings
from featkit._run.origins import refuse_unknown_padding
from featkit._run.request import recorded_settings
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
    provenance: Provenance | None, source: str, run: Run, *, only_warns: bool = False
) -> None:
    """Refuse features whose record shows that their first column is not the log energy."""
    refuse_unknown_padding(provenance, source)
    if not (provenance and provenance.config):
        return
    recorded = Recorded(provenance.features, 0, provenance.config)
    if not (settings := recorded_settings(source, recorded, run.inputs)):
        return
    steps = [link.name for link in settings.features.links]
    steps += [change.split()[0] for change in provenance.changes]
    is_changed = any(name in STEPS and STEPS[name].changes_energy for name in steps)
    if is_changed or not settings.features.starts_with_energy:
        if not only_warns:
            raise DataError(
                f"{source}: the first column of these features is not the log energy",
                "Decide on features from featkit mfcc, or from fbank with --use-energy, before any "
                "CMVN. `featkit kaldi compute-vad` takes any first column, as Kaldi does.",
            )
        run.warnings.once("energy", f"{source}: the decision {NOT_ENERGY}")
