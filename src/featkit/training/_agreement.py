"""Whether stored features from several sources can be one dataset."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

from featkit._errors import DataError, FeatkitError
from featkit._front_end import FrontEnd
from featkit._inputs.frames import FrameRate
from featkit._inputs.recorded import recorded_front_end
from featkit._run.configs import config_at_hand
from featkit._streams.inputs import Inputs

# They say which audio is taken, or what noise is drawn, and not what a column means.
_HARMLESS = {"seed", "allow_downsample", "allow_upsample", "resampler"}

Facts = dict[str, object]


def facts_of(name: str, width: tuple[int, ...] | None, rate: FrameRate, inputs: Inputs) -> Facts:
    """What is known of a source's front end."""
    facts: Facts = {} if width is None else {"columns": math.prod(width)}
    if recorded := recorded_front_end(name, inputs):
        facts["features"] = recorded.features
        with contextlib.suppress(FeatkitError):  # A directory's config may be its user's own.
            config: Any = config_at_hand(name, recorded.config)
            front = FrontEnd.from_config(config, features=recorded.features)
            options = front._settings.features
            facts |= {k: x for k, x in vars(options).items() if k not in _HARMLESS}
            # Sizes may be given in milliseconds or in samples.
            facts["front end"], facts["then"] = front, repr(facts.get("then", ()))
            if options.sample_frequency is None:
                del facts["sample_frequency"]
    return facts if rate.is_assumed else facts | {"frame rate": round(rate.hertz, 1)}


def refuse_unless_alike(names: Sequence[str], facts: Sequence[Facts]) -> None:
    for (name, own), (other, theirs) in itertools.combinations(zip(names, facts, strict=True), 2):
        odd = [fact for fact in own if own[fact] != theirs.get(fact, own[fact])]
        is_same = "front end" in own.keys() & theirs.keys() and "front end" not in odd
        for fact in odd:
            if fact == "columns" or not (is_same or fact == "front end"):
                raise DataError(
                    f"{name} and {other} come from different front ends: "
                    f"{fact} is {own[fact]!s:.60} in one, and {theirs[fact]!s:.60} in the other",
                    "Compute the features of both with the same options.",
                )
