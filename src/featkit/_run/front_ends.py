"""The sources of a front end that take more than a config: models, records and statistics."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from featkit._errors import DataError, UsageError, located
from featkit._features.cmvn import mean_and_scale
from featkit._features.options import FeatureOptions
from featkit._features.pipeline import make_pipeline
from featkit._inputs.recorded import Recorded, recorded_front_end
from featkit._run.settings import Settings
from featkit._streams.inputs import Inputs
from featkit._streams.lines import Problems, read_lines
from featkit._tables.access import Access
from featkit._tables.catalogs import open_statistics
from featkit._tables.catalogs.base import Entry
from featkit._tables.values import Policy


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
            text = "".join(line for _, line in read_lines(path, inputs)).replace("_", "-")
            is_named_so = "mfcc" in os.path.basename(path).lower() and "--use-power" not in text
            if is_named_so or "--num-ceps" in text or "--cepstral-lifter" in text:
                return "mfcc"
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
    own = np.array(features.value_scale)
    shift = np.array(features.value_shift) - mean / np.where(own, own, 1)
    # As short as float32 allows, since they go into configs.
    shifts, scales = (tuple(map(float, x.astype("f4").astype(str))) for x in (shift, own * scale))
    return replace(features, value_shift=shifts, value_scale=scales)
