"""From finished parts to the files of the data directory."""

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from featkit._corpus.data_dir import CHECKED_LISTS, DataDir, group_by_speaker
from featkit._errors import DataError
from featkit._extraction.provenance import provenance_of
from featkit._frontend.pipeline import make_pipeline
from featkit._frontend.recorded import RATE_FILE
from featkit._frontend.resolver import Request
from featkit._frontend.settings import ExtractionSettings
from featkit._io.inputs import Inputs
from featkit._io.outputs import Outputs
from featkit._io.replacing import ANY_FILE, ANY_INDEX_FILE
from featkit._io.sinks import reporting_write_errors
from featkit._io.specifiers import WriteSpecifier, to_bytes
from featkit._io.stores import FileOpener, FileStore
from featkit._options.declare import format_option_value
from featkit._options.job import ManifestOptions
from featkit._parts.feature_folder import FeatureFolder
from featkit._parts.files import remove
from featkit._parts.records import JoinedRecords
from featkit._rows import BLOCK_BYTES, Array
from featkit._tables.ark_writer import ArkWriter
from featkit._tables.formats.statistics import encode_global_statistics
from featkit._tables.provenance import record_index, record_path
from featkit._tables.stored import read_into_array

_log = logging.getLogger(__name__)

_SPEEDS = "speeds"  # marks a directory that --speed has made


class DataDirOutput:
    def __init__(
        self,
        directory: DataDir,
        folder: FeatureFolder,
        settings: ExtractionSettings,
        configs: list[str],
        inputs: Inputs,
    ) -> None:
        self._directory, self._folder = directory, folder
        self._provenance = provenance_of(settings, None)
        # The lists of a perturbed directory have the speeds and the whole paths already.
        self._is_new = settings.inputs.speed != (1,)
        as_listed = replace(settings.inputs, speed=(1,)), settings.output, ManifestOptions()
        self._settings = (
            ExtractionSettings(settings.base, settings.features, *as_listed)
            if self._is_new
            else settings
        )
        self._text = self._settings.as_config()  # Now, since it may be refused.
        self._states_shift = any(map(_states_shift, configs))
        self._speeds = format_option_value(settings.inputs.speed)
        if self._is_new and not directory.has(_SPEEDS) and any(map(directory.has, CHECKED_LISTS)):
            cause = f"{directory.path} is a data directory that --speed has not made"
            raise DataError(cause, "Name another --speed-dir, or remove this one.")
        self._config = f"conf/{settings.features.name}.conf"
        # The directory's config stays if it is an input, or shared. It must then be true already.
        path = directory.file(self._config)
        is_input = os.path.realpath(path) in map(os.path.realpath, configs)
        self._keeps_config = os.path.isfile(path) and (
            is_input or os.path.islink(os.path.dirname(path))
        )
        own = Request(settings.features.name, config=path)
        if self._keeps_config and own.settings(inputs).features != settings.features:
            raise DataError(
                f"{path} is {'an input' if is_input else 'in a linked folder'}, "
                "and would have to be replaced by the options of this run",
                "Edit it, or keep your own config outside the data directory.",
            )

    def files(self, parts: int) -> list[str]:
        """All that has been written, or was found as it should be."""
        of_parts = [path for n in range(1, parts + 1) for path in self._folder.all_of(n)]
        of_parts += [record_path(self._folder.archive(n)) for n in range(1, parts + 1)]
        return [*map(self._directory.file, self._names), self._folder.cmvn, *of_parts]

    def write(
        self,
        written: JoinedRecords,
        speakers: Mapping[str, str],
        lists: Mapping[str, list[bytes]],
        rates: Counter[int],
        newest: int,
    ) -> None:
        """Index what is written, and replace `lists`. `newest` is when an input last changed."""
        file, folder, features = self._directory.file, self._folder, self._settings.features
        rate = rates.most_common(1)[0][0]
        seconds, columns = make_pipeline(features, rate).frame_seconds, features.columns
        texts = {
            **({_SPEEDS: [f"{self._speeds}\n".encode()]} if self._is_new else {}),
            **{name: [line + b"\n" for line in lines] for name, lines in lists.items()},
            **({} if self._keeps_config else {self._config: [to_bytes(self._text)]}),
            "frame_shift": [f"{_shift_text(seconds, self._states_shift)}\n".encode()],
            "feats_dim": [b"%d\n" % columns],
            "feats_type": [f"{features.name}\n".encode()],
            # What a config's `auto` came to.
            RATE_FILE: [
                f"{features.sample_frequency or (rate if len(rates) == 1 else 'auto')}\n".encode()
            ],
            "utt2num_frames": written.lines("%d", written.frames),
            "utt2dur": written.lines("%.7g", written.seconds),
            "feats_shape": written.lines(f"%d,{columns}", written.frames),
        }
        self._names = [*texts, "cmvn.scp", "global_cmvn.stats", "feats.scp"]
        with reporting_write_errors(file("conf")):
            folder.disk.make_folders(file("conf"))
        # A file that links to another directory's is that one's, and must stay as it is.
        with Outputs(folder.disk, through_links=False) as outputs:
            for name, text in texts.items():
                outputs.listing(file(name), ANY_FILE).write(text)
            statistics = WriteSpecifier("ark", folder.cmvn, file("cmvn.scp"))
            writer = ArkWriter(outputs, statistics, ANY_FILE, ANY_INDEX_FILE)
            overall = np.zeros((2, columns + 1))
            for speaker, total in _statistics(folder, written, speakers, columns):
                writer.write([(speaker, total)])
                overall += total
            outputs.archive(file("global_cmvn.stats"), ANY_FILE).write(
                encode_global_statistics(overall, "binary")
            )
            places = outputs.listing(file("feats.scp"), ANY_INDEX_FILE)  # the last to appear
            places.write(written.index(folder.archive))
            record_index(outputs, places, self._provenance)
            changed = outputs.changed_files()
            if file("feats.scp") in changed:
                self._tell_of_other_features()
            for name in (*lists, self._config, "feats.scp", "cmvn.scp"):
                if file(name) in changed:
                    folder.back_up(name)
            for name in (
                set(CHECKED_LISTS) - lists.keys() if self._is_new else ()
            ):  # of another source
                folder.back_up(name)
                remove(file(name))
            if not changed:
                outputs.cancel()
            # An earlier run may have mended the lists, or written all this, with --no-sync.
            kept = [] if changed else [folder.cmvn, *map(file, self._names)]
            kept += [path for path in map(file, CHECKED_LISTS) if not os.path.islink(path)]
            folder.disk.sync_existing(kept)
        # For make, whose target this is: it is up to date with all that was read.
        if changed or newest > os.stat(file("feats.scp")).st_mtime_ns:
            os.utime(file("feats.scp"))

    def _tell_of_other_features(self) -> None:
        """Of those that the index has now, unless they are these very parts."""
        index, new_kind = self._directory.file("feats.scp"), self._settings.features.name
        old = _first_line(index).split(None, 1)[-1:]
        ours = self._folder.archive(0).removesuffix("0.ark")
        if old and not (archive := old[0].rpartition(":")[0] or old[0]).startswith(ours):
            kind = _first_line(self._directory.file("feats_type")) or "other"
            _log.warning(
                "replacing %s: it lists %s features in %s, and this run has %s in %s. "
                "The old index goes to .backup/.",
                *(index, kind, archive, new_kind, self._folder.path),
            )


def _states_shift(config: str) -> bool:
    text = Path(config).read_bytes() if os.path.isfile(config) else b""
    return bool(re.search(rb"(?m)^--frame-shift=[0-9]", text))


def _shift_text(seconds: float, is_stated: bool) -> str:
    """That of Kaldi's scripts wherever it is true, since combine_data.sh compares the bytes."""
    text = f"{seconds:.3f}"
    return text if float(text) == seconds and (is_stated or seconds != 0.01) else repr(seconds)


def _first_line(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.readline(2**16).strip())
    except OSError:
        return ""


def _statistics(
    folder: FeatureFolder, written: JoinedRecords, speakers: Mapping[str, str], columns: int
) -> Iterator[tuple[str, Array]]:
    """Utterances are summed in the order of their keys, so the parts leave no trace in the bits."""
    files, size = FileOpener(), 16 * (columns + 1)
    stores = {
        number: FileStore(files, folder.own(number, "stats")) for number in set(written.numbers)
    }
    constraints = np.empty(
        (2 + BLOCK_BYTES // size, 2, columns + 1), "<f8"
    )  # The first is the total.
    places = zip(written.numbers, written.items, strict=True)
    for speaker, own in group_by_speaker(map(speakers.__getitem__, written.keys), places):
        constraints[0] = 0
        for start in range(0, len(own), len(constraints) - 1):
            some, filled = own[start : start + len(constraints) - 1], 1
            # Neighbours in a file have the same origin, and are read together.
            origins = [(number, item - row) for row, (number, item) in enumerate(some, 1)]
            for (number, origin), together in itertools.groupby(origins):
                stop = filled + len(list(together))
                read_into_array(stores[number], (origin + filled) * size, constraints[filled:stop])
                filled = stop
            constraints[0] = constraints[:filled].sum(axis=0)
        yield speaker, constraints[0]
