"""From finished parts to the files of the data directory."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from featkit._commands.directory.folder import FeatureFolder
from featkit._commands.directory.records import Record
from featkit._commands.settings import Settings
from featkit._errors import DataError
from featkit._features.plan import make_plan
from featkit._inputs.data_dir import DataDir, by_speaker
from featkit._streams.names import WriteSpecifier, to_bytes
from featkit._streams.outputs import Outputs
from featkit._streams.sinks import reporting
from featkit._streams.stores import File, Files
from featkit._tables.ark import ArkWriter
from featkit._tables.statistics import encode_global
from featkit._tables.stored import fetch


class Row(NamedTuple):
    """Where an utterance is: `records[part]`, at `item` of its lists."""

    part: int  # from 0
    item: int


def config_name(settings: Settings) -> str:
    return f"conf/{settings.features.name}.conf"


def join(
    directory: DataDir,
    folder: FeatureFolder,
    settings: Settings,
    records: Sequence[Record],
    speakers: Mapping[str, str],
    lists: Mapping[str, list[bytes]],
    rate: int,
    *,
    keeps_config: bool,
) -> bool:
    """Index the utterances in `speakers`, and replace `lists`. Returns whether a file changed."""
    rows = {
        key: Row(part, item)
        for part, record in enumerate(records)
        for item, key in enumerate(record.keys)
        if key in speakers
    }
    kind, columns = settings.features.name, max(record.columns for record in records)
    plan, config = make_plan(settings.features, rate), config_name(settings)
    small = {
        **({} if keeps_config else {config: settings.as_config()}),
        "frame_shift": f"{plan.shift / plan.rate!r}\n",
        "feats_dim": f"{columns}\n",
        "feats_type": f"{kind}\n",
    }
    with folder.publishing():
        for number, record in enumerate(records, 1):
            if not folder.is_intact(number, record):
                raise DataError(
                    f"{folder.archive(number)} is not as this run made or found it",
                    "Does another run use other options? Do all machines share this folder?",
                )
        with reporting(directory.file("conf")):
            os.makedirs(directory.file("conf"), exist_ok=True)
        # A file that links to another directory's is that one's, and must stay as it is.
        with Outputs(through_links=False) as outputs:
            for name, lines in lists.items():
                outputs.listing(directory.file(name)).write([line + b"\n" for line in lines])
            for name, text in small.items():
                outputs.listing(directory.file(name)).write([to_bytes(text)])
            _write_statistics(outputs, directory, folder, rows, speakers, columns)
            _write_indexes(outputs, directory, folder, rows, records, columns)
            changed = outputs.changed_files()
            for name in (*lists, config, "feats.scp", "cmvn.scp"):
                if directory.file(name) in changed:
                    folder.back_up(name)
            if not changed:
                outputs.cancel()
        folder.remove_beyond(len(records))
    return bool(changed)


def _write_indexes(
    outputs: Outputs,
    directory: DataDir,
    folder: FeatureFolder,
    rows: Mapping[str, Row],
    records: Sequence[Record],
    columns: int,
) -> None:
    frame_counts, durations, shapes = (
        outputs.listing(directory.file(name))
        for name in ("utt2num_frames", "utt2dur", "feats_shape")
    )
    places = outputs.listing(directory.file("feats.scp"), is_index=True)  # the last to appear
    archives = [os.fsencode(folder.archive(part + 1)) for part in range(len(records))]
    for key, (part, item) in sorted((to_bytes(key), row) for key, row in rows.items()):
        record = records[part]
        frame_counts.write([b"%s %d\n" % (key, record.frames[item])])
        durations.write([b"%s %.7g\n" % (key, record.seconds[item])])
        shapes.write([b"%s %d,%d\n" % (key, record.frames[item], columns)])
        places.write([b"%s %s:%d\n" % (key, archives[part], record.offsets[item])])


def _write_statistics(
    outputs: Outputs,
    directory: DataDir,
    folder: FeatureFolder,
    rows: Mapping[str, Row],
    speakers: Mapping[str, str],
    columns: int,
) -> None:
    """Utterances are summed in the order of their keys, so the parts leave no trace in the bits."""
    writer = ArkWriter(outputs, WriteSpecifier("ark", folder.cmvn, directory.file("cmvn.scp")))
    files = Files(lambda status, name: None)
    stores = {
        part: File(files, folder.statistics(part + 1)) for part in {x.part for x in rows.values()}
    }
    own = np.empty((2, columns + 1), "<f8")
    overall = np.zeros(own.shape)
    for speaker, keys in by_speaker(speakers):
        total = np.zeros(own.shape)
        for key in keys:
            part, item = rows[key]
            total += fetch(stores[part], item * own.nbytes, own)
        writer.write([(speaker, total)])
        overall += total
    outputs.archive(directory.file("global_cmvn.stats")).write(encode_global(overall, "binary"))
