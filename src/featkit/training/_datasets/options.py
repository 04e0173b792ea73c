"""The keywords that both datasets take."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from featkit._errors import UsageError
from featkit._io.specifiers import PathName, optional_name

_MODES = ("train", "valid", "test", "infer")
# Keywords of the command line or of other loaders, and what does their job here.
_MISPLACED = {
    "chunk": "For random pieces of so many seconds, give AudioDataset crop=; for fixed ones, "
    "segments=.",
    "max_duration": "To limit a batch, give max_frames: the seconds times front.frame_rate. To "
    "leave out long records, give max_duration to the dataset.",
    "max_cuts": "Give make_loader a batch_size.",
    "sample_rate": "Give the front end a sample_frequency.",
    "channel": "Give it to the front end.",
    **dict.fromkeys(("batch_size", "max_frames", "shuffle"), "Give it to make_loader."),
}

F = TypeVar("F", bound=Callable[..., Any])
Names = PathName | Sequence[PathName]
Lists = PathName | Sequence[PathName | None] | None


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    tensors: bool = False
    limit: int | None = None
    label_ids: Mapping[Any, int] | None = None
    background: bool = False
    vocab: Names | None = None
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
        return self.mode in ("test", "infer")

    @property
    def evaluates(self) -> bool:
        """Whether results are counted, so that no record may stand in for another."""
        return self.mode != "train"

    @property
    def sets_tokens(self) -> bool:
        return self.vocab is not None or self.tokenizer is not None

    def check(self, sources: int, *, gives_features: bool) -> None:
        if self.mode not in _MODES:
            raise UsageError(f"mode is one of {', '.join(_MODES)}, not {self.mode!r}")
        if self.limit is not None and self.limit < 1:
            raise UsageError(f"limit must be at least 1, not {self.limit}")
        for name in () if gives_features else ("augmentor", "cmvn", "then"):
            if (value := getattr(self, name)) is not None and (name != "then" or len(value)):
                raise UsageError(f"{name} works on features, so it needs payload='feats'")
        if self.norm_vars and self.cmvn is None:
            raise UsageError("norm_vars is for cmvn", "Name the statistics, or drop it.")
        for kind in ("duration", "tokens"):
            low, high = getattr(self, f"min_{kind}"), getattr(self, f"max_{kind}")
            if not 0 <= (low or 0) <= (math.inf if high is None else high):
                raise UsageError(f"min_{kind} and max_{kind} must rise from 0, not {low}, {high}")
        if self.weights is not None:
            if len(self.weights) != sources or not all(0 < x < math.inf for x in self.weights):
                cause = f"weights must be a number above 0 for each of the {sources} sources"
                raise UsageError(f"{cause}, not {self.weights}")
            if self.keeps_order:
                raise UsageError(f"the mode {self.mode} serves each record once", "Drop weights.")


def unknown_keyword(function: str, name: str) -> TypeError:
    hint = _MISPLACED.get(name, "")
    return TypeError(f"{function}() got an unexpected keyword argument '{name}'. {hint}".strip())


def naming_unknown_keywords(init: F) -> F:
    """For a dataset's `__init__`, whose signature lists all its keywords."""
    known = inspect.signature(init).parameters.keys()

    @functools.wraps(init)
    def checked(self: Any, *arguments: Any, **keywords: Any) -> None:
        for name in keywords.keys() - known:
            raise unknown_keyword(type(self).__name__, name)
        init(self, *arguments, **keywords)

    return cast(F, checked)


def names_of(source: Names) -> list[str]:
    given: Any = source if isinstance(source, list | tuple) else [source]
    names: list[str] = [os.fspath(name) for name in given]
    if not names:
        raise UsageError("the list of sources is empty")
    return names


def for_each(count: int, **lists: Lists) -> list[dict[str, str | None]]:
    """The lists of each of so many sources. One list alone serves them all."""
    each: dict[str, Any] = {
        name: value if isinstance(value, list | tuple) else [value] * count
        for name, value in lists.items()
    }
    for name, values in each.items():
        if len(values) != count:
            raise UsageError(f"{name} names {len(values)} lists, for {count} sources")
    return [{name: optional_name(values[i]) for name, values in each.items()} for i in range(count)]
