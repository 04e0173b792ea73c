"""The matrices that travel through a job."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from featkit._rows import Array, Rows
from featkit._tables.provenance import FrameFacts


@dataclass(slots=True, repr=False, eq=False)
class Matrix:
    """The value of one utterance in a table: features as a rule, or a vector such as VAD's."""

    key: str
    rows: Array | Rows  # `Rows` while it is unread, which a long one stays until it is written
    facts: FrameFacts | None  # None if it has the table's usual timing, and no padding

    @property
    def frames(self) -> int:
        shape = self.rows.shape
        return shape[0] if shape else 1

    @property
    def unpadded(self) -> int | None:
        """If it ends in padding, the number of rows before that."""
        return self.facts.unpadded if self.facts else None

    @property
    def audio_rows(self) -> range:
        """The rows that are left without the padding at either end."""
        return range(self.frames)[self.facts.leading if self.facts else 0 : self.unpadded]

    @property
    def stated_frame_seconds(self) -> float | None:
        """The frame shift in the header of the file that it was read from, as HTK's has one."""
        return None

    @property
    def place(self) -> str | None:
        """How an scp would point to it, if it is stored already."""
        return None

    @property
    def where(self) -> str:
        """The name that a message gives the matrix."""
        return self.key

    def release_rows(self) -> None:
        """Keep only the shape, once the values have been encoded. Many batches wait their turn."""
        self.rows = _ReleasedRows(self.rows)

    def seconds(self, usual_frame_seconds: float) -> float:
        """How long the utterance lasts, as utt2dur is to list it."""
        raise NotImplementedError


class _ReleasedRows(Rows):
    def __init__(self, rows: Array | Rows) -> None:
        self.shape = rows.shape
        self.dtype = rows.dtype


AnyMatrix = TypeVar("AnyMatrix", bound=Matrix)


class MatrixStack(Sequence[AnyMatrix]):
    """Many tiny float32 matrices in one array, which a writer can take without an object each."""

    keys: Sequence[str]
    rows: Array  # of all the matrices, one after another
    frames: list[int]
    seconds: list[float]
    facts: FrameFacts  # the same for all

    def __len__(self) -> int:
        return len(self.frames)
