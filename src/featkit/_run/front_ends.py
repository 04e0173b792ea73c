"""The sources of a front end that take more than a config: models, records and statistics."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from featkit._errors import DataError, UsageError, located
from featkit._features.cmvn import mean_and_scale
from featkit._features.kinds import FeatureOptions, PitchOptions
from featkit._features.pipeline import make_pipeline
from featkit._inputs.recorded import Recorded, recorded_front_end
from featkit._options.config import read_config
from featkit._run.settings import Settings
from featkit._streams.inputs import Inputs
from featkit._streams.lines import Problems
from featkit._tables.access import Access
from featkit._tables.catalogs import open_statistics
from featkit._tables.catalogs.base import Entry
from featkit._tables.values import Policy

# In this order, since PLP has the options of MFCC too.
_TELLING = {
    "plp": {"lpc_order", "compress_factor", "cepstral_scale"},
    "mfcc": {"num_ceps", "cepstral_lifter"},
    "spectrogram": {"return_raw_fft"},
    "pitch": {"min_f0", "max_f0"},
}


def recorded_in(folder: str, inputs: Inputs) -> Recorded:
    if not (recorded := recorded_front_end(folder, inputs)):
        hint = "fbank --data-dir and pack leave one. For a model, use --model or from_model."
        raise DataError(f"{folder} is a folder with no record of a front end", hint)
    return recorded


def as_recorded(settings: Settings) -> Recorded:
    features = settings.features
    rate, config = features.sample_frequency, settings.of_front_end().as_config()
    seconds = make_pipeline(features, rate).frame_seconds if rate else features.frame_seconds
    return Recorded(features.name, seconds, config)


def kind_of(configs: Sequence[str], inputs: Inputs) -> str:
    """Kaldi's own configs tell it only by their names."""
    for path in configs:
        if os.path.isdir(path):
            return recorded_in(path, inputs).features
        if os.path.isfile(path):
            names = {line.name for line in read_config(path, inputs, Problems())}
            title = "" if "use_power" in names else os.path.basename(path).lower()
            for kind, own in _TELLING.items():
                if names & own or (kind in title and not (kind == "pitch" and "fbank" in title)):
                    return kind
    return "fbank"


def with_global_cmvn(features: FeatureOptions, name: str, inputs: Inputs) -> FeatureOptions:
    """Its numbers become the front end's own, so that a record of that needs no other file."""
    if not isinstance(entry := open_statistics(name, Access(Policy(), inputs, Problems())), Entry):
        raise UsageError(
            f"{name} is a table, not global statistics", "Apply it with convert --cmvn."
        )
    statistics = entry.read()
    try:
        mean, scale = mean_and_scale(statistics, variances=True)
        if len(mean) != features.columns:
            raise DataError(f"it has {len(mean)} columns, and the features {features.columns}")
    except DataError as error:
        raise located(error, name) from None
    if isinstance(features, PitchOptions) or features.then or features.with_pitch:
        from featkit._features.then.links import written_out

        last = f"apply-cmvn --norm-vars {written_out(statistics)}"
        return replace(features, then=(*features.then, last))
    own = np.array(features.value_scale)
    shift = np.array(features.value_shift) - mean / np.where(own, own, 1)
    # As short as float32 allows, since they go into configs.
    shifts, scales = (tuple(map(float, x.astype("f4").astype(str))) for x in (shift, own * scale))
    return replace(features, value_shift=shifts, value_scale=scales)
