"""The files that a job leaves in a Kaldi data directory, made from its finished parts.

They are what make_fbank.sh and compute_cmvn_stats.sh would leave, and a few for other toolkits:
feats.scp, cmvn.scp, global_cmvn.stats, utt2dur, utt2num_frames, feats_shape, the config, and some
files of one line such as frame_shift. All are published together, feats.scp last. If none would
change, none is touched.
"""

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from featkit._corpus.data_dir import CHECKED_LISTS, DataDir, group_by_speaker
from featkit._errors import DataError
from featkit._extraction.provenance import provenance_of
from featkit._frontend.resolver import FrontEndOptions
from featkit._frontend.settings import ExtractionSettings, make_pipeline
from featkit._io.inputs import Inputs
from featkit._io.outputs import Outputs
from featkit._io.replacing import ANY_FILE, ANY_INDEX_FILE
from featkit._io.sinks import reporting_write_errors
from featkit._io.specifiers import WriteSpecifier, to_bytes
from featkit._io.stores import FileOpener, FileStore
from featkit._options.declare import format_option_value
from featkit._options.job import ManifestOptions
from featkit._parts.data_dir_contents import ListLines
from featkit._parts.files import FeatureFolder, remove_files
from featkit._parts.records import JoinedRecords
from featkit._rows import BLOCK_BYTES, Array
from featkit._tables.ark_writer import ArkWriter
from featkit._tables.provenance import record_index, record_path
from featkit._tables.stored import read_into_array

_log = logging.getLogger(__name__)

_SPEEDS_FILE = "speeds"  # marks a directory that --speed has made, and so may write again


class DataDirOutput:
    """Writes a job's files into `directory`. It is created before the work, to refuse early.

    `configs` are the paths of the job's --config files.
    """

    def __init__(
        self,
        directory: DataDir,
        folder: FeatureFolder,
        settings: ExtractionSettings,
        configs: Sequence[str],
        inputs: Inputs,
    ) -> None:
        self._directory = directory
        self._folder = folder
        self._features = settings.features
        self._speeds = settings.inputs.speed
        self._is_speed_dir = self._speeds != (1,)
        self._provenance = provenance_of(settings)
        self._config_name = f"conf/{settings.features.name}.conf"
        self._config_text = _config_for_directory(settings)
        self._is_shift_in_config = any(map(_sets_frame_shift, configs))
        self._refuse_foreign_speed_dir()
        self._keeps_config = self._check_existing_config(configs, inputs)

    def _refuse_foreign_speed_dir(self) -> None:
        directory = self._directory
        has_lists = any(map(directory.has, CHECKED_LISTS))
        if self._is_speed_dir and has_lists and not directory.has(_SPEEDS_FILE):
            cause = f"{directory.path} is a data directory that --speed has not made"
            raise DataError(cause, "Name another --speed-dir, or remove this one.")

    def _check_existing_config(self, configs: Sequence[str], inputs: Inputs) -> bool:
        """Whether the directory's config must stay, since it is an input or in a shared conf/.

        It must then describe this job's features already.
        """
        path = self._directory.file(self._config_name)
        is_input = os.path.realpath(path) in map(os.path.realpath, configs)
        is_shared = os.path.islink(os.path.dirname(path))
        if not (os.path.isfile(path) and (is_input or is_shared)):
            return False
        existing = FrontEndOptions(self._features.name, config=path).resolve(inputs)
        if existing.features != self._features:
            raise DataError(
                f"{path} is {'an input' if is_input else 'in a linked folder'}, "
                "and would have to be replaced by the options of this run",
                "Edit it, or keep your own config outside the data directory.",
            )
        return True

    def write(
        self,
        table: JoinedRecords,
        speakers: Mapping[str, str],
        lists: ListLines,
        newest_input_ns: int,
    ) -> list[str]:
        """Index the entries of `table`, and replace the user's `lists` with these lines.

        Returns the paths of all files that were written, or were found to be right already.
        """
        file, folder = self._directory.file, self._folder
        texts = self._small_files(table, lists)
        names = [*texts, "cmvn.scp", "global_cmvn.stats", "feats.scp"]
        paths = [*map(file, names), folder.cmvn_path]
        with reporting_write_errors(file("conf")):
            folder.disk.make_folders(file("conf"))

        # A file that links to another directory's is replaced, and that directory's stays.
        with Outputs(folder.disk, through_links=False) as outputs:
            for name, text in texts.items():
                outputs.listing(file(name), ANY_FILE).write([text])
            self._write_statistics(outputs, table, speakers)
            index = outputs.listing(file("feats.scp"), ANY_INDEX_FILE)  # the last to appear
            index.write([table.as_index(folder.archive_path)])
            record_index(outputs, index, self._provenance)

            changed = outputs.changed_files()
            self._back_up(changed, lists)
            # An earlier run may have mended the lists, or written all this, with --no-sync.
            to_sync = [path for path in map(file, CHECKED_LISTS) if not os.path.islink(path)]
            if not changed:
                outputs.cancel()
                to_sync = [*paths, *to_sync]
            folder.disk.sync_existing(to_sync)

        # feats.scp is a Makefile's target, so it must not be older than any input.
        if changed or newest_input_ns > os.stat(file("feats.scp")).st_mtime_ns:
            os.utime(file("feats.scp"))
        return paths

    def _small_files(self, table: JoinedRecords, lists: ListLines) -> dict[str, bytes]:
        """The contents of every file but the statistics and the two indexes, by name."""
        # A run with nothing to do does not wait for this import.
        from featkit._frontend.recorded import RATE_FILE

        features = self._features
        rates = table.audio_totals.rates
        [(usual_rate, _)] = rates.most_common(1)
        frame_seconds = make_pipeline(features, usual_rate).frame_seconds

        texts = {}
        if self._is_speed_dir:
            texts[_SPEEDS_FILE] = _one_line(format_option_value(self._speeds))
        for name, lines in lists.items():
            texts[name] = b"\n".join([*lines, b""])
        if not self._keeps_config:
            texts[self._config_name] = to_bytes(self._config_text)
        return texts | {
            "frame_shift": _one_line(_spell_frame_shift(frame_seconds, self._is_shift_in_config)),
            "feats_dim": _one_line(features.columns),
            "feats_type": _one_line(features.name),
            RATE_FILE: _one_line(features.sample_frequency or _only_rate(rates)),
            "utt2num_frames": table.as_list("%d", table.frames),
            "utt2dur": table.as_list("%.7g", table.seconds),
            "feats_shape": table.as_list(f"%d,{features.columns}", table.frames),
        }

    def _write_statistics(
        self, outputs: Outputs, table: JoinedRecords, speakers: Mapping[str, str]
    ) -> None:
        # A run with nothing to do does not wait for this import.
        from featkit._tables.formats.statistics import encode_global_statistics

        file, columns = self._directory.file, self._features.columns
        by_speaker = WriteSpecifier("ark", self._folder.cmvn_path, file("cmvn.scp"))
        writer = ArkWriter(outputs, by_speaker, ANY_FILE, ANY_INDEX_FILE)
        overall = np.zeros((2, columns + 1))
        for speaker, statistics in _sum_by_speaker(self._folder, table, speakers, columns):
            writer.write([(speaker, statistics)])
            overall += statistics
        encoded = encode_global_statistics(overall, "binary")
        outputs.archive(file("global_cmvn.stats"), ANY_FILE).write(encoded)

    def _back_up(self, changed: Sequence[str], lists: ListLines) -> None:
        """Copy to .backup/ whatever the user may miss of the files that are about to go."""
        file = self._directory.file
        if file("feats.scp") in changed:
            self._warn_of_other_features()
        for name in (*lists, self._config_name, "feats.scp", "cmvn.scp"):
            if file(name) in changed:
                self._folder.back_up(name)
        if self._is_speed_dir:
            # An earlier run may have left these there, from another original directory.
            for name in set(CHECKED_LISTS) - lists.keys():
                self._folder.back_up(name)
                remove_files(file(name))

    def _warn_of_other_features(self) -> None:
        """Warn if the old feats.scp points to other archives than this job's."""
        index = self._directory.file("feats.scp")
        fields = _first_line(index).split(None, 1)
        if not fields:
            return
        place = fields[-1]
        old_archive = place.rpartition(":")[0] or place
        before_number = self._folder.archive_path(0).removesuffix("0.ark")
        if not old_archive.startswith(before_number):
            old_kind = _first_line(self._directory.file("feats_type")) or "other"
            _log.warning(
                "replacing %s: it lists %s features in %s, and this run has %s in %s. "
                "The old index goes to .backup/.",
                index,
                old_kind,
                old_archive,
                self._features.name,
                self._folder.folder,
            )

    def paths_of_parts(self, part_count: int) -> list[str]:
        """All files of the parts, with the table records beside their archives."""
        folder, numbers = self._folder, range(1, part_count + 1)
        paths = [path for number in numbers for path in folder.all_paths(number)]
        return paths + [record_path(folder.archive_path(number)) for number in numbers]


def _config_for_directory(settings: ExtractionSettings) -> str:
    """The config that gives the same features from the directory's own lists."""
    if settings.inputs.speed != (1,):  # The new wav.scp has the speeds and the whole paths in it.
        inputs = replace(settings.inputs, speed=(1,))
        settings = replace(settings, inputs=inputs, manifests=ManifestOptions())
    return settings.as_config()


def _sets_frame_shift(config: str) -> bool:
    text = Path(config).read_bytes() if os.path.isfile(config) else b""
    return bool(re.search(rb"(?m)^--frame-shift=[0-9]", text))


def _spell_frame_shift(seconds: float, is_in_config: bool) -> str:
    """Spell it as Kaldi's scripts do wherever that is exact, since combine_data.sh compares bytes.

    They write 0.01 by default, but three decimals if the config sets --frame-shift.
    """
    three_decimals = f"{seconds:.3f}"
    is_kaldi_default = seconds == 0.01 and not is_in_config
    if float(three_decimals) == seconds and not is_kaldi_default:
        return three_decimals
    return repr(seconds)


def _only_rate(rates: Counter[int]) -> int | str:
    """What a config's --sample-frequency=auto came to: one rate, or still "auto"."""
    return next(iter(rates)) if len(rates) == 1 else "auto"


def _one_line(value: object) -> bytes:
    return f"{value}\n".encode()


def _first_line(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.readline(2**16).strip())
    except OSError:
        return ""


def _sum_by_speaker(
    folder: FeatureFolder, table: JoinedRecords, speakers: Mapping[str, str], columns: int
) -> Iterator[tuple[str, Array]]:
    """Yield each speaker's CMVN statistics, from those that the parts keep for each utterance.

    Utterances are added in the order of their keys, so the bits do not depend on the parts. Each
    array is valid until the next is asked for.
    """
    opener = FileOpener()
    stores = {n: FileStore(opener, folder.statistics_path(n)) for n in set(table.part_numbers)}
    utterance_bytes = 2 * (columns + 1) * 8
    block_length = 1 + BLOCK_BYTES // utterance_bytes
    # Row 0 is the sum so far, and the others take a block of utterances.
    terms = np.empty((1 + block_length, 2, columns + 1), "<f8")

    def read_block(places: Sequence[tuple[int, int]]) -> None:
        # Neighbours in a part's file have the same shift from row to position, and take one read.
        shifts = [(number, position - row) for row, (number, position) in enumerate(places, 1)]
        row = 1
        for (number, shift), neighbours in itertools.groupby(shifts):
            stop = row + len(list(neighbours))
            read_into_array(stores[number], (row + shift) * utterance_bytes, terms[row:stop])
            row = stop

    all_places = zip(table.part_numbers, table.positions_in_parts, strict=True)
    for speaker, places in group_by_speaker([speakers[key] for key in table.keys], all_places):
        terms[0] = 0
        for first in range(0, len(places), block_length):
            block = places[first : first + block_length]
            read_block(block)
            terms[0] = terms[: 1 + len(block)].sum(axis=0)
        yield speaker, terms[0]
