"""Kaldi's voice activity decisions for stored features, whose first column is the log energy.

The rule itself is `VadDecisions`, which `select-voiced-frames` shares. This module applies it to
the matrices of a job, and checks by a table's record that the rule makes sense for it.
"""

import numpy as np

from featkit._errors import DataError, UsageError
from featkit._extraction.provenance import recorded_settings, refuse_unknown_padding
from featkit._frontend.settings import ExtractionSettings
from featkit._frontend.steps.base import apply_step
from featkit._frontend.steps.options import ComputeVadOptions, VadOptions
from featkit._frontend.steps.parsing import STEP_PROGRAMS
from featkit._frontend.steps.voicing import VadDecisions, require_energy_column
from featkit._job.job import Job
from featkit._job.ledger import JobWarnings
from featkit._job.table_source import MatrixChange, StoredMatrix
from featkit._rows import read_whole
from featkit._tables.provenance import Provenance

_EXTRACTORS_OF_LHOTSE = "kaldi-", "kaldifeat-", "librosa-", "whisper-"  # how their names start


def vad_change(options: ComputeVadOptions, warnings: JobWarnings) -> MatrixChange:
    """The change for a `TableSource` that turns features into a vector: 1 for each voiced frame."""
    step = VadDecisions(options, options.omit_unvoiced_utts)

    def decide(stored: StoredMatrix) -> StoredMatrix:
        matrix = stored.as_float_matrix()
        key, features = matrix.key, matrix.rows
        audio = matrix.audio_rows
        if len(audio) == matrix.frames:
            decisions = apply_step(step.for_utterance(key, features), features)
        elif not audio:
            decisions = np.zeros(matrix.frames, np.float32)
        else:  # Padding is unvoiced, and must not pull the mean energy down.
            speech = read_whole(features)[audio.start : audio.stop]
            decisions = read_whole(apply_step(step.for_utterance(key, speech), speech))
            decisions = np.pad(decisions, (audio.start, matrix.frames - audio.stop))
        if isinstance(decisions, np.ndarray) and not decisions.any():
            warnings.about_recording(key, f"{key} has no voiced frame")
        return matrix.with_rows(decisions)

    return decide


def check_features_for_vad(
    provenance: Provenance | None,
    source: str,
    options: VadOptions,
    job: Job,
    *,
    only_warns: bool = False,
) -> None:
    """Refuse features whose record shows that the thresholds do not fit their first column.

    A table with no record passes, since nothing is known of its columns.
    """
    refuse_unknown_padding(provenance, source)
    if not provenance:
        return
    settings = recorded_settings(provenance, source, job.inputs)
    try:
        if settings:
            is_changed = _has_changed_energy(settings, provenance)
            require_energy_column(settings.features, options, is_changed=is_changed)
        elif provenance.features.startswith(_EXTRACTORS_OF_LHOTSE):
            _require_own_threshold(provenance.features, options)
    except UsageError as error:
        if not only_warns:
            raise DataError(f"{source}: {error.message}", error.hint) from None
        job.warnings.once("energy", f"{source}: {error.message}")


def _has_changed_energy(settings: ExtractionSettings, provenance: Provenance) -> bool:
    """Steps may have run with --then, or later on the stored table."""
    steps = [parsed.name for parsed in settings.features.then_steps]
    steps += [change.split()[0] for change in provenance.changes]
    return any(name in STEP_PROGRAMS and STEP_PROGRAMS[name].changes_energy for name in steps)


def _require_own_threshold(extractor: str, options: VadOptions) -> None:
    """A manifest does not say whether the first column is the energy, but the scale is known."""
    if options.vad_energy_threshold == VadOptions().vad_energy_threshold:
        raise UsageError(
            f"VAD's threshold is for samples of up to 32768, and lhotse's {extractor} is of "
            "samples of up to 1",
            "Decide on features from featkit mfcc. Or, if the first column of these is the log "
            "energy, give a --vad-energy-threshold for it.",
        )
