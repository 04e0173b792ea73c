"""The keywords that both datasets take, and their checks. docs/training.md says what each does."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from featkit._errors import UsageError
from featkit._io.specifiers import PathName, optional_name

OneOrMoreNames = PathName | Sequence[PathName]
# A list by key, such as `text`: one for all the sources of a dataset, or one for each.
ListPerSource = PathName | Sequence[PathName | None] | None

_MODES = ("train", "valid", "test", "infer")


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """The keywords of both `FeatureDataset` and `AudioDataset`."""

    tensors: bool = False
    limit: int | None = None
    label_ids: Mapping[Any, int] | None = None
    background: bool = False
    vocab: OneOrMoreNames | None = None
    tokenizer: Any = None
    unit: str = "word"
    start_token: str | None = None
    end_token: str | None = None
    unknown_token: str | None = None
    mode: str = "train"
    cmvn: PathName | None = None
    norm_vars: bool = False
    then: str | Sequence[str] = ()
    augmentor: Any = None
    mixup_epochs: int = 0
    min_duration: float | None = None
    max_duration: float | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    weights: Sequence[float] | None = None
    seed: int = 0
    allow_commands: bool = False

    @property
    def keeps_order(self) -> bool:
        """Whether this is for decoding, which goes in the list's order and needs no text."""
        return self.mode in ("test", "infer")

    @property
    def evaluates(self) -> bool:
        """Whether results are counted, so that no record may stand in for another."""
        return self.mode != "train"

    @property
    def has_vocab_or_tokenizer(self) -> bool:
        return self.vocab is not None or self.tokenizer is not None

    @property
    def needs_text(self) -> bool:
        """Whether a record with no text is an error."""
        return self.has_vocab_or_tokenizer and not self.keeps_order

    @property
    def limits_duration(self) -> bool:
        return self.min_duration is not None or self.max_duration is not None

    def feature_keywords(self) -> list[str]:
        """The names of the keywords in use that work on features."""
        is_given = {
            "augmentor": self.augmentor is not None,
            "cmvn": self.cmvn is not None,
            "then": self.then is not None and len(self.then) > 0,
        }
        return [name for name in is_given if is_given[name]]

    def check(self, source_count: int, *, serves_features: bool) -> None:
        """Refuse impossible values, and keywords that contradict each other."""
        if self.mode not in _MODES:
            raise UsageError(f"mode is one of {', '.join(_MODES)}, not {self.mode!r}")
        if self.limit is not None and self.limit < 1:
            raise UsageError(f"limit must be at least 1, not {self.limit}")
        if not serves_features and (names := self.feature_keywords()):
            raise UsageError(f"{names[0]} works on features, so it needs payload='feats'")
        if self.norm_vars and self.cmvn is None:
            raise UsageError("norm_vars is for cmvn", "Name the statistics, or drop it.")
        _check_limits("duration", self.min_duration, self.max_duration)
        _check_limits("tokens", self.min_tokens, self.max_tokens)
        if self.weights is not None:
            if len(self.weights) != source_count or not all(0 < x < math.inf for x in self.weights):
                cause = f"weights must be a number above 0 for each of the {source_count} sources"
                raise UsageError(f"{cause}, not {self.weights}")
            if self.keeps_order:
                raise UsageError(f"the mode {self.mode} serves each record once", "Drop weights.")


def _check_limits(quantity: str, low: float | None, high: float | None) -> None:
    if not 0 <= (low or 0) <= (math.inf if high is None else high):
        raise UsageError(f"min_{quantity} and max_{quantity} must rise from 0, not {low}, {high}")


def as_names(one_or_more: OneOrMoreNames) -> list[str]:
    """Return the names in an argument that is one path or a list of them."""
    given: Any = one_or_more if isinstance(one_or_more, list | tuple) else [one_or_more]
    if not given:
        raise UsageError("the list of sources is empty")
    return [os.fspath(name) for name in given]


def list_for_each_source(keyword: str, given: ListPerSource, count: int) -> list[str | None]:
    """Return the list that a keyword such as `text` names for each of `count` sources."""
    names: Any = given if isinstance(given, list | tuple) else [given] * count
    if len(names) != count:
        raise UsageError(f"{keyword} names {len(names)} lists, for {count} sources")
    return [optional_name(name) for name in names]


# Keywords that people bring from the command line or from other loaders, and what does their job.
_HINTS_FOR_UNKNOWN_KEYWORDS = {
    "chunk": "For random pieces of so many seconds, give AudioDataset crop=; for fixed ones, "
    "segments=.",
    "max_duration": "To limit a batch, give max_frames: the seconds times front.frame_rate. To "
    "leave out long records, give max_duration to the dataset.",
    "max_cuts": "Give make_loader a batch_size.",
    "sample_rate": "Give the front end a sample_frequency.",
    "channel": "Give it to the front end.",
    **dict.fromkeys(("batch_size", "max_frames", "shuffle"), "Give it to make_loader."),
}

Init = TypeVar("Init", bound=Callable[..., None])


def unknown_keyword_error(function: str, keyword: str) -> TypeError:
    hint = _HINTS_FOR_UNKNOWN_KEYWORDS.get(keyword, "")
    return TypeError(f"{function}() got an unexpected keyword argument '{keyword}'. {hint}".strip())


def explains_unknown_keywords(init: Init) -> Init:
    """Decorate a dataset's `__init__`, so that the TypeError names its class and gives a hint."""
    known = inspect.signature(init).parameters.keys()

    @functools.wraps(init)
    def checked(self: object, *arguments: object, **keywords: object) -> None:
        if unknown := keywords.keys() - known:
            raise unknown_keyword_error(type(self).__name__, min(unknown))
        init(self, *arguments, **keywords)

    return cast(Init, checked)
