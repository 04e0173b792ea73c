"""The sources of a front end that take more than a config: models, records and statistics."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from featkit._errors import DataError, UsageError, with_location
from featkit._frontend.kinds import FeatureOptions, PitchOptions
from featkit._frontend.pipeline import make_pipeline
from featkit._frontend.recorded import RecordedFrontEnd, recorded_front_end
from featkit._frontend.settings import ExtractionSettings
from featkit._frontend.steps.cmvn_statistics import mean_and_scale
from featkit._io.inputs import Inputs
from featkit._io.text import InputProblems
from featkit._options.config import read_config
from featkit._tables.access import TableAccess
from featkit._tables.catalog import TableEntry
from featkit._tables.formats.registry import ReadPolicy
from featkit._tables.readers import open_statistics

# In this order, since PLP has the options of MFCC too.
_TELLING = {
    "plp": {"lpc_order", "compress_factor", "cepstral_scale"},
    "mfcc": {"num_ceps", "cepstral_lifter"},
    "spectrogram": {"return_raw_fft"},
    "pitch": {"min_f0", "max_f0"},
}


def recorded_in(folder: str, inputs: Inputs) -> RecordedFrontEnd:
    if not (recorded := recorded_front_end(folder, inputs)):
        hint = "fbank --data-dir and pack leave one. For a model, use --model or from_model."
        raise DataError(f"{folder} is a folder with no record of a front end", hint)
    return recorded


def as_recorded(settings: ExtractionSettings) -> RecordedFrontEnd:
    features = settings.features
    rate, config = features.sample_frequency, settings.of_front_end().as_config()
    seconds = make_pipeline(features, rate).frame_seconds if rate else features.frame_seconds
    return RecordedFrontEnd(features.name, seconds, config)


def guess_feature_kind(configs: Sequence[str], inputs: Inputs) -> str:
    """Kaldi's own configs tell it only by their names."""
    for path in configs:
        if os.path.isdir(path):
            return recorded_in(path, inputs).features
        if os.path.isfile(path):
            names = {line.name for line in read_config(path, inputs, InputProblems())}
            title = "" if "use_power" in names else os.path.basename(path).lower()
            by_title = "mfcc" if "mfcc" in title else title.removesuffix(".conf")
            by_options = (kind for kind, own in _TELLING.items() if names & own)
            if (kind := next(by_options, by_title)) in _TELLING:
                return "plp" if (kind, by_title) == ("mfcc", "plp") else kind
    return "fbank"


def with_global_cmvn(features: FeatureOptions, name: str, inputs: Inputs) -> FeatureOptions:
    """Its numbers become the front end's own, so that a record of that needs no other file."""
    if not isinstance(
        entry := open_statistics(name, TableAccess(ReadPolicy(), inputs, InputProblems())),
        TableEntry,
    ):
        raise UsageError(
            f"{name} is a table, not global statistics", "Apply it with convert --cmvn."
        )
    statistics = entry.read()
    try:
        mean, scale = mean_and_scale(statistics, variances=True)
        if len(mean) != features.columns:
            raise DataError(f"it has {len(mean)} columns, and the features {features.columns}")
    except DataError as error:
        raise with_location(error, name) from None
    if isinstance(features, PitchOptions) or features.then or features.with_pitch:
        from featkit._frontend.steps.parsing import matrix_as_text

        last = f"apply-cmvn --norm-vars {matrix_as_text(statistics)}"
        return replace(features, then=(*features.then, last))
    own = np.array(features.value_scale)
    shift = np.array(features.value_shift) - mean / np.where(own, own, 1)
    # As short as float32 allows, since they go into configs.
    shifts, scales = (tuple(map(float, x.astype("f4").astype(str))) for x in (shift, own * scale))
    return replace(features, value_shift=shifts, value_scale=scales)
