"""Objects of other libraries as AUDIO, such as a Hugging Face `Dataset` or lhotse's `CutSet`.

featkit imports none of those libraries, and knows their objects by the attributes that they have.
To add a kind, write a module with `utterances(live_object, context)`, and give it a row in
`_LIVE_KINDS`.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from featkit._errors import UsageError
from featkit._io.specifiers import PathName

if TYPE_CHECKING:
    from featkit._corpus.reading import ReadingContext
    from featkit._corpus.utterances import Utterances


class LiveObject(Protocol):
    """A `Dataset`, an `IterableDataset` or a `CutSet`."""

    def filter(self, *arguments: Any, **keywords: Any) -> Any: ...


AudioInput = PathName | LiveObject


class _LiveKind(NamedTuple):
    attributes: tuple[str, ...]  # that its class has
    module: str
    is_stream: bool = False  # whether it can only be read from its start


_LIVE_KINDS = (
    _LiveKind(("cache_files", "select", "features"), "featkit._corpus.hugging_face.live_dataset"),
    _LiveKind(
        ("set_epoch", "take", "features"), "featkit._corpus.hugging_face.live_iterable", True
    ),
    _LiveKind(("filter_supervisions", "to_eager"), "featkit._corpus.manifests.lhotse_live"),
)


class LiveAudio(str):
    """The name of a live object, such as `<Dataset>`, which carries the object along.

    It goes wherever the name of AUDIO goes, and `CorpusLists` then reads the object.
    """

    value: Any
    kind: _LiveKind
    # What its reader needs for as long as its utterances may be opened.
    kept: list[object]

    @classmethod
    def of(cls, value: object, kind: _LiveKind) -> Self:
        name = cls(f"<{type(value).__name__}>")
        name.value, name.kind, name.kept = value, kind, []
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds only the name. Whoever needs the object again must keep that itself."""
        return str, (str(self),)

    def utterances(self, context: "ReadingContext") -> "Utterances":
        reader = importlib.import_module(self.kind.module)
        found: Utterances = reader.utterances(self.value, context)
        return found


def audio_name(audio: AudioInput) -> str:
    """Return the name of a path, or of a live object. Public functions do this with their AUDIO."""
    if isinstance(audio, str | os.PathLike):
        name = os.fspath(audio)
        if not isinstance(name, str) or "\0" in name:
            raise UsageError(f"audio must be text with no NUL in it, not {audio!r:.60}")
        return name
    for kind in _LIVE_KINDS:
        if all(hasattr(type(audio), name) for name in kind.attributes):
            return LiveAudio.of(audio, kind)
    if isinstance(audio, dict) and audio and all(hasattr(x, "features") for x in audio.values()):
        cause = f"this {type(audio).__name__} has the splits {', '.join(map(str, audio))}"
        raise UsageError(cause, f"Give one of them, as in dataset[{str(next(iter(audio)))!r}].")
    raise UsageError(f"audio must be a path, a Dataset or a CutSet, not {audio!r:.60}")


def as_given(name: str) -> Any:
    """The reverse of `audio_name`."""
    return name.value if isinstance(name, LiveAudio) else name


def refuse_if_live_stream(name: str) -> None:
    """Refuse, for a dataset, an object whose rows cannot be read at random."""
    if isinstance(name, LiveAudio) and name.kind.is_stream:
        raise UsageError(
            f"{name} can only be read in order, and a dataset reads its rows at random",
            "Load it without streaming=True, or loop over featkit.open_corpus(dataset).",
        )


def refuse_if_live(name: str, what: str) -> None:
    """Refuse a live object for `what`, such as "--parts", which needs the corpus in files."""
    if isinstance(name, LiveAudio):
        hint = "Save it, as with save_to_disk or to_file, and give that name."
        raise UsageError(f"{what} needs a corpus in files, and {name} is an object", hint)
