"""Whether stored features from several sources can be one dataset."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from featkit._errors import DataError
from featkit._features.kinds import FeatureOptions
from featkit._inputs.frames import FrameRate
from featkit._run.origins import differing_option, settings_of
from featkit._streams.inputs import Inputs
from featkit._tables.provenance import Provenance


class SourceFacts(NamedTuple):
    """What is known of a source's front end. Whatever is None agrees with anything."""

    name: str
    columns: int | None
    frame_rate: float | None
    features: FeatureOptions | None
    later_steps: list[str] | None


def facts_of(
    name: str,
    width: tuple[int, ...] | None,
    rate: FrameRate,
    provenance: Provenance | None,
    inputs: Inputs,
) -> SourceFacts:
    settings = provenance and settings_of(provenance, name, inputs)
    # By their names alone, since each source has statistics and transforms of its own.
    steps = [change.split()[0] for change in provenance.changes] if provenance else []
    return SourceFacts(
        name=name,
        columns=None if width is None else math.prod(width),
        frame_rate=None if rate.is_assumed else round(rate.hertz, 1),
        features=settings.features if settings else None,
        later_steps=[step for step in steps if step != "slice"] if settings else None,
    )


def _differences(own: SourceFacts, theirs: SourceFacts) -> Iterator[tuple[str, object, object]]:
    def if_unlike(fact: str, one: object, other: object) -> Iterator[tuple[str, object, object]]:
        if None not in (one, other) and one != other:
            yield fact, one, other

    yield from if_unlike("columns", own.columns, theirs.columns)
    if own.features and theirs.features:
        yield from if_unlike("features", own.features.name, theirs.features.name)
        if option := differing_option(own.features, theirs.features):
            yield option, getattr(own.features, option), getattr(theirs.features, option)
    yield from if_unlike("the list of later steps", own.later_steps, theirs.later_steps)
    yield from if_unlike("frame rate", own.frame_rate, theirs.frame_rate)


def refuse_unless_alike(sources: Sequence[SourceFacts]) -> None:
    for own, theirs in itertools.combinations(sources, 2):
        for fact, one, other in _differences(own, theirs):
            raise DataError(
                f"{own.name} and {theirs.name} come from different front ends: "
                f"{fact} is {one!s:.60} in one, and {other!s:.60} in the other",
                "Compute the features of both with the same options.",
            )
