"""What both loaders share: their epochs, their saved state, and their workers.

A *lap* is one pass over the data. An *epoch* is what one `for batch in loader` serves. The two are
the same, unless `looped_nominal_epoch` makes every epoch so many batches. The laps then run on
across the ends of the epochs.

A state is a dictionary of plain numbers and strings:

    version    1 to 3
    identity   a list of facts about the data and the batches, which must all be equal on loading
    settings   more such facts, by name, so that a refusal can say which one differs
    epoch, position, lap, offset   the `LoaderProgress`
    crc32      of those four
"""

import copy
import operator
import pickle
import sys
import zlib
from collections.abc import Generator, Iterator, Mapping
from dataclasses import asdict, astuple, dataclass, fields, replace
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from featkit._errors import UsageError
from featkit.training._batch_memory import forking_workers
from featkit.training._batches import import_torch
from featkit.training._datasets.base import is_for_evaluation

# Version 2 added the checksum. From version 3, `max_frames` gives all epochs equally many batches.
STATE_VERSION = 3


@dataclass(frozen=True)
class LoaderProgress:
    """How far a loader has come. Its fields are stored in a state, under these names."""

    epoch: int = 0
    position: int = 0  # the batches served in this epoch
    lap: int = 0
    offset: int = 0  # the batches served in this lap

    def crc32(self) -> int:
        return zlib.crc32(b"%d %d %d %d" % astuple(self))

    def in_next_epoch(self) -> "LoaderProgress":
        return replace(self, epoch=self.epoch + 1, position=0)

    def in_next_lap(self) -> "LoaderProgress":
        return replace(self, lap=self.lap + 1, offset=0)


class NumberedBatch(NamedTuple):
    lap: int
    offset: int  # the number of batches before it in its lap
    batch: Any


class NoBatch:
    """Takes the place of a batch that has lost all its records. It counts, but is not served.

    The class itself is the marker, because its identity survives a pickle.
    """


class Loader:
    """Iterating serves the rest of the current epoch, or all of a validation or test set."""

    def __init__(self, dataset: Any, nominal_epoch: int | None) -> None:
        self.dataset = dataset
        self._nominal_epoch = nominal_epoch
        self._evaluates = is_for_evaluation(dataset)
        self._state_version = STATE_VERSION
        self.reset()

    # What a subclass provides

    def _open_batches(self) -> Iterator[NumberedBatch]:
        """Return the batches from `_progress` to the lap's end, or with nominal epochs for ever.

        The iterator must not refer to the loader. If the two were freed as a cycle, torch would
        wait 5 s for each worker to end.
        """
        raise NotImplementedError

    def _identity(self) -> list[object]:
        """A state's `identity`. The list must stay as it is, or stored states would be refused."""
        raise NotImplementedError

    def _named_settings(self) -> dict[str, object]:
        """A state's `settings`. Only those that a state has are compared, so more may be added."""
        return {}

    def _use_state_version(self, version: int) -> None:
        """Keep to the batches of the version with which a resumed run began."""
        self._state_version = version

    # Epochs

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration serves, from 0."""
        return self._progress.epoch

    @property
    def position(self) -> int:
        """How many batches of that epoch have been served."""
        return self._progress.position

    @property
    def drained(self) -> bool:
        """Whether an epoch has just ended, and no batch of the next has been served."""
        return self.epoch > 0 and not self.position

    def reset(self) -> None:
        """Go back to the start of epoch 0."""
        self._go_to(LoaderProgress())
        self._requested_epoch: int | None = None  # from `set_epoch` until the next iteration
        self._is_resuming = False  # from `load_state_dict` until the next iteration
        self._latest_iteration: object = None  # a token of the one iteration that may end the epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration serve this epoch from its start.

        A state that has just been loaded keeps its place, unless it is of an earlier epoch.
        """
        self._requested_epoch = operator.index(epoch)

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """Lightning calls `batch_sampler.sampler.set_epoch` before each pass over any loader."""
        return SimpleNamespace(sampler=SimpleNamespace(set_epoch=self.set_epoch))

    @property
    def sampler(self) -> NoReturn:
        """Accelerate's `skip_first_batches` asks for this, in order to build another loader."""
        raise AttributeError(
            "a loader of make_loader has no sampler, and resumes by its own state. In place of "
            "skip_first_batches, call accelerator.register_for_checkpointing(loader). Give "
            "transformers' Trainer the dataset, not a loader."
        )

    def __iter__(self) -> Iterator[Any]:
        # As a generator, this waits for the first `next`. Lightning calls `set_epoch` after `iter`.
        self._choose_start()
        self._latest_iteration = iteration = object()
        try:
            yield from self._rest_of_epoch()
        except GeneratorExit:
            if self._latest_iteration is iteration and not sys.is_finalizing():
                self._end_epoch_if_all_served()
            raise

    def _go_to(self, progress: LoaderProgress) -> None:
        self._progress = progress
        self._batches: Iterator[NumberedBatch] | None = None

    def _choose_start(self) -> None:
        """Decide whether a new iteration carries on, or starts an epoch from its beginning."""
        requested = self._requested_epoch
        was_resuming = self._is_resuming
        self._requested_epoch = None
        self._is_resuming = False
        if was_resuming and (requested is None or requested <= self.epoch):
            return
        self._end_epoch_if_all_served()
        if requested is None and not self._evaluates:
            return
        epoch = self.epoch if requested is None else requested
        if epoch == self.epoch and not self.position:
            return  # It is there already, and keeps any batches that the workers have fetched.
        if self._nominal_epoch:
            self._go_to(replace(self._progress, epoch=epoch, position=0))
        else:
            self._go_to(LoaderProgress(epoch=epoch, lap=epoch))

    def _rest_of_epoch(self) -> Iterator[Any]:
        while self._progress.position != self._nominal_epoch:  # Without one, until the lap ends.
            # The iterator outlives a nominal epoch, so that its workers and their prefetch do too.
            self._batches = self._batches or self._open_batches()
            try:
                lap, offset, batch = next(self._batches)
            except StopIteration:
                self._go_to(self._progress.in_next_lap())
                break
            except BaseException:
                self._batches = None  # Going on opens the data again, at this batch if it can.
                raise
            self._progress = LoaderProgress(self.epoch, self.position + 1, lap, offset + 1)
            if batch is not NoBatch:
                yield batch
        self._progress = self._progress.in_next_epoch()

    def _end_epoch_if_all_served(self) -> None:
        """End the epoch for a caller that takes `len(loader)` batches, and asks for no more."""
        if not self.position or self.position != operator.length_hint(self):
            return
        if not self._nominal_epoch:
            if self._batches:
                next(self._batches, None)  # At its end it frees the workers and their memory.
            self._go_to(self._progress.in_next_lap())
        self._progress = self._progress.in_next_epoch()

    # Saving and resuming

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's place. It counts the batches that were served, not those fetched."""
        return {
            "version": self._state_version,
            "identity": self._identity(),
            "settings": self._named_settings(),
            **asdict(self._progress),
            "crc32": self._progress.crc32(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the place in a state. One that is damaged or from other data is refused."""
        if not isinstance(state, Mapping) or state.get("version") not in (1, 2, STATE_VERSION):
            raise UsageError(f"this is no state of a loader of version 1 to {STATE_VERSION}")
        try:
            identity = list(state["identity"])
            settings = dict(state.get("settings", {}))
            counts = [operator.index(state[field.name]) for field in fields(LoaderProgress)]
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"this state is damaged: {type(error).__name__}: {error}") from None
        self._refuse_other_data(identity, settings)

        progress = LoaderProgress(*counts)
        if not self._is_reachable(progress):
            raise UsageError("this state is damaged: no loader comes to such a place")
        # torch.load checks nothing of the checkpoint that a state is kept in.
        has_checksum = state["version"] > 1 or "crc32" in state
        if has_checksum and state.get("crc32") != progress.crc32():
            raise UsageError("this state is damaged: its checksum is wrong")

        self._use_state_version(max(2, state["version"]))  # 1 and 2 have the same batches.
        self._go_to(progress)
        self._is_resuming = True
        self._latest_iteration = None

    def _refuse_other_data(self, identity: list[object], settings: dict[str, object]) -> None:
        differing = [
            name
            for name, value in self._named_settings().items()
            if settings.get(name, value) != value
        ]
        if differing or identity != self._identity():
            which = f": it differs in {', '.join(differing[:5])}" if differing else ""
            raise UsageError(
                f"this state is from other data, or from other settings of the batches{which}",
                "Only the workers and the rank may differ. To start afresh, do not load it.",
            )

    def _is_reachable(self, progress: LoaderProgress) -> bool:
        if not all(0 <= count < 2**63 for count in astuple(progress)):
            return False
        if self._nominal_epoch:
            return progress.position <= self._nominal_epoch
        return (progress.epoch, progress.position) == (progress.lap, progress.offset)


def no_collation(batch: Any) -> Any:
    """The `collate_fn` for what is a batch already. torch's default would make tensors of it."""
    return batch


class LoaderWorkers:
    """Runs passes of torch's DataLoader, and replaces persistent workers after any error.

    torch would go on with a worker that has died or timed out, and with one whose `worker_init_fn`
    failed, which it reports only once. A DataLoader keeps its persistent workers for life, so the
    passes run on a copy of `data_loader`, and dropping that copy dismisses them.
    """

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        self.data_loader = import_torch().utils.data.DataLoader(dataset, **options)
        self._copy_in_use: Any = None

    @property
    def are_kept(self) -> bool:
        """Whether the next pass will use the persistent workers of the last one."""
        return self._copy_in_use is not None and self.data_loader.persistent_workers

    def dismiss(self) -> None:
        self._copy_in_use = None

    def one_pass(self) -> Generator[Any]:
        if self._copy_in_use is None:
            self._copy_in_use = copy.copy(self.data_loader)
        batches = None
        try:
            with forking_workers():
                batches = iter(self._copy_in_use)
            yield from batches
        except GeneratorExit:
            raise
        except BaseException:
            self.dismiss()
            # The traceback would keep the workers until a collection, which waits 5 s for each.
            if shut_down := getattr(batches, "_shutdown_workers", None):
                shut_down()
            raise

    def __getstate__(self) -> tuple[Any, bytes]:
        """Pickle the generator apart, for ranks that are spawned, as by Lightning's `ddp_spawn`.

        torch would send its state in shared memory, and free that before the process starts.
        """
        without_generator = copy.copy(self.data_loader)
        without_generator.generator = None
        return without_generator, pickle.dumps(self.data_loader.generator)

    def __setstate__(self, state: tuple[Any, bytes]) -> None:
        self.data_loader, pickled_generator = state
        self.data_loader.generator = pickle.loads(pickled_generator)
        self._copy_in_use = None
