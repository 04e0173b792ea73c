"""Features for a whole Kaldi data directory: plan the parts, make those that are due, join them."""

import os
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from featkit import _limits as limits
from featkit._commands.cores import checked_jobs
from featkit._commands.directory import cluster
from featkit._commands.directory.contents import Contents
from featkit._commands.directory.finishing import finish
from featkit._commands.directory.folder import FeatureFolder
from featkit._commands.directory.joining import config_name, join
from featkit._commands.directory.making import Maker
from featkit._commands.directory.making import account as account
from featkit._commands.directory.planning import Part as Part
from featkit._commands.directory.records import Record
from featkit._commands.ledger import Ledger
from featkit._commands.ledger import Warnings as Warnings
from featkit._commands.request import Request, Summary, Tally
from featkit._commands.settings import Settings
from featkit._commands.weights import guess_seconds as guess_seconds
from featkit._errors import DataError, UsageError
from featkit._features.backends import check_names
from featkit._features.backends import choose as choose
from featkit._features.options import KINDS
from featkit._inputs.data_dir import DataDir
from featkit._options.declare import flag as flag
from featkit._streams.commands import Commands
from featkit._streams.inputs import Inputs
from featkit._streams.names import Name, optional_name
from featkit._streams.outputs import Outputs


@dataclass(frozen=True, kw_only=True)
class DirectorySummary(Summary):
    parts: int
    parts_made: int
    trimmed: int  # utterances that fix_data_dir left out, since a list lacked them
    lists_to_fix: tuple[str, ...]


def extract_data_dir(
    data_dir: Name,
    features: str = "fbank",
    *,
    feat_dir: Name | None = None,
    parts: int | None = None,
    part: int | None = None,
    scheduler: str | None = None,
    fix_data_dir: bool = False,
    **flags: Any,
) -> DirectorySummary:
    """Do what `featkit fbank --data-dir` does, or with `features="mfcc"`, `featkit mfcc`.

    The other keywords are as for `extract_fbank`.

    >>> import featkit, pathlib
    >>> _ = pathlib.Path("clips/wav.scp").write_text("a-1 clips/spk1-utt1.wav\\n")
    >>> _ = pathlib.Path("clips/utt2spk").write_text("a-1 a\\n")
    >>> [featkit.extract_data_dir("clips", "mfcc", parts=2).parts_made for _ in range(2)]
    [2, 0]
    """
    request = Request(features, **flags)
    _check_arguments(features, data_dir, feat_dir, parts, part, scheduler)
    check_names(request.device, request.backend)
    # A scheduler starts many of these on one machine.
    jobs = checked_jobs(1 if request.jobs is None and (part or scheduler) else request.jobs)
    if part and request.device == "auto" and request.backend != "triton":
        request.device = "cpu"
    with Outputs() as outputs, Commands(request.command_timeout) as commands:
        newest = _Newest(outputs)
        inputs = Inputs(commands, newest.guard)
        settings = request.settings(inputs)
        if settings.run.write_utt2dur or settings.run.write_num_frames:
            raise UsageError(
                "--data-dir writes utt2dur and utt2num_frames itself", "Drop the flag."
            )
        rejects = None if part else request.rejects  # The run that joins lists those of all parts.
        ledger = Ledger.opened(outputs, request.skip_bad, False, rejects, settings.run.verbose > 0)
        inputs.check_again()
        directory = DataDir(os.fspath(data_dir))
        keeps_config = _must_keep_config(directory, settings, request, inputs)
        folder = FeatureFolder(directory.path, optional_name(feat_dir), features)
        contents = Contents(directory, settings, inputs, ledger, request, fixing=fix_data_dir)
        parts = parts or folder.earlier_parts() or contents.usual_parts(for_cluster=bool(scheduler))
        planned = contents.plan(parts, part)
        maker = Maker(
            folder=folder,
            places=contents.places,
            settings=settings,
            parts=parts,
            jobs=jobs,
            command_timeout=request.command_timeout,
        )
        folder.prepare()
        records, made = finish(planned, maker, request, ledger, scheduler)

        if part:
            tally, to_fix = _tally(records, None), list[str]()
        else:
            kept = contents.kept(records)
            tally = _tally(records, kept)
            ledger.close(tally.utterances)
            tally.warn_of_mixed_rates(settings)
            mended, to_fix = contents.mend(kept)
            speakers = {key: owners.speaker for key, owners in kept.items()}
            rate = tally.rates.most_common(1)[0][0]
            changed = join(
                directory,
                folder,
                settings,
                records,
                speakers,
                mended,
                rate,
                keeps_config=keeps_config,
            )
            # For make, whose target this is: it is up to date with all that was read.
            if changed or newest.modified > os.stat(directory.file("feats.scp")).st_mtime_ns:
                os.utime(directory.file("feats.scp"))
    fields = tally.fields(request, ledger, settings)
    fields["filtered"] -= contents.trimmed
    return DirectorySummary(
        **fields,
        device=" and ".join(sorted({record.device for record in made or records})),
        backend=" and ".join(sorted({record.backend for record in made or records} - {""})),
        jobs=jobs,
        parts=parts,
        parts_made=len(made),
        trimmed=contents.trimmed,
        lists_to_fix=tuple(to_fix),
    )


def _check_arguments(
    features: str,
    data_dir: Name,
    feat_dir: Name | None,
    parts: int | None,
    part: int | None,
    scheduler: str | None,
) -> None:
    if features not in KINDS:
        raise UsageError(f"the features must be {' or '.join(KINDS)}, not '{features}'")
    for option, name in (("data-dir", data_dir), ("feat-dir", feat_dir), ("scheduler", scheduler)):
        if name == "":
            raise UsageError(f"--{option} is an empty name", "Is a variable not set?")
    if parts is not None and not 1 <= parts <= limits.PARTS:
        raise UsageError(f"--parts must be 1 to {limits.PARTS}, not {parts}")
    if part is not None:
        if parts is None:
            raise UsageError("--part needs --parts", "For example: --parts 8 --part 3.")
        if not 1 <= part <= parts:
            raise UsageError(f"--part must be 1 to {parts}, not {part}", "Parts count from 1.")
        if scheduler:
            raise UsageError("--part and --scheduler are two ways to share the work", "Give one.")
    if scheduler:
        cluster.check_installed()


def _must_keep_config(
    directory: DataDir, settings: Settings, request: Request, inputs: Inputs
) -> bool:
    """Whether the directory's config is an input, or shared. It must then be true already."""
    path = directory.file(config_name(settings))
    is_input = os.path.realpath(path) in map(os.path.realpath, request.configs)
    if not os.path.isfile(path) or not (is_input or os.path.islink(os.path.dirname(path))):
        return False
    if Request(settings.features.name, config=path).settings(inputs).features != settings.features:
        raise DataError(
            f"{path} is {'an input' if is_input else 'in a linked folder'}, "
            "and would have to be replaced by the options of this run",
            "Edit it, or keep your own config outside the data directory.",
        )
    return True


def _tally(records: Sequence[Record], kept: Container[str] | None) -> Tally:
    tally = Tally()
    for record in records:
        rows = [row for row, key in enumerate(record.keys) if kept is None or key in kept]
        columns: Any = record.frames, record.seconds, record.rates
        tally.add(*([column[row] for row in rows] for column in columns))
    return tally


class _Newest:
    """The guard of the outputs, which also notes when an input last changed."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs, self.modified = outputs, 0

    def guard(self, status: os.stat_result, name: str) -> None:
        self._outputs.guard(status, name)
        self.modified = max(self.modified, status.st_mtime_ns)
