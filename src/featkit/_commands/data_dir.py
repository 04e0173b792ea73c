"""Features for a whole Kaldi data directory: plan the parts, make those that are due, join them."""

import os
from typing import Any

from featkit._corpus.data_dir import CHECKED_LISTS, DataDir, FixableProblems
from featkit._errors import UsageError
from featkit._frontend.kinds import FEATURE_KINDS, unknown_kind_error
from featkit._frontend.resolver import FrontEndOptions, Request, summary_fields, warn_of_mixed_rates
from featkit._frontend.settings import ExtractionSettings, JobOptions
from featkit._io.specifiers import PathName, optional_name
from featkit._options.declare import as_flag
from featkit._options.keywords import also_takes
from featkit._parts.data_dir_contents import DataDirContents, SpeedPerturbedContents
from featkit._parts.data_dir_output import DataDirOutput
from featkit._parts.driver import DirectorySummary, make_due_parts, makers, run_for, settle_parts
from featkit._parts.feature_folder import FeatureFolder
from featkit._parts.records import JoinedRecords
from featkit._parts.tasks import ExtractionTask
from featkit._parts.up_to_date import UpToDateCache
from featkit._run.output import check
from featkit._run.run import Run
from featkit._tables.ark_writer import ArkWriter


@also_takes(JobOptions, Request, FrontEndOptions)
def extract_data_dir(
    data_dir: PathName,
    features: str = "fbank",
    *,
    feat_dir: PathName | None = None,
    speed_dir: PathName | None = None,
    fix_data_dir: bool = False,
    **flags: Any,
) -> DirectorySummary:
    """Do what `featkit fbank --data-dir` does, or the command that `features` names.

    The other keywords are as for `extract_fbank`.

    >>> import featkit, pathlib
    >>> _ = pathlib.Path("clips/wav.scp").write_text("a-1 clips/spk1-utt1.wav\\n")
    >>> _ = pathlib.Path("clips/utt2spk").write_text("a-1 a\\n")
    >>> [featkit.extract_data_dir("clips", "mfcc", parts=2).parts_made for _ in range(2)]
    [2, 0]
    """
    _check_arguments(features, data_dir, feat_dir, speed_dir)
    with run_for(request := Request(features, **flags)) as run:
        target = DataDir(os.fspath(speed_dir or data_dir))
        # A step that read these would find other statistics in each run.
        run.outputs.will_replace(*map(target.file, ("cmvn.scp", "global_cmvn.stats")))
        watch, settings = UpToDateCache(run), _checked(request.settings(run.inputs), speed_dir)
        directory = DataDir(os.fspath(data_dir))
        if fix_data_dir:
            run.problems = FixableProblems(directory)
        access = run.begin(verbose=settings.output.verbose > 0)
        directory.check()
        named = f"{features}_pitch" if getattr(settings.features, "with_pitch", False) else features
        folder = FeatureFolder(target.path, optional_name(feat_dir), named)
        folder.disk = run.outputs.disk
        run.outputs.will_replace(folder.cmvn)
        run.inputs.guard_again(*(x.table.names[0] for x in settings.features.links if x.table))
        index = DataDirOutput(target, folder, settings, request.configs, run.inputs)
        where = directory.path, target.path, folder.path
        if last := watch.recall(folder.joined, request, settings, where, fix_data_dir):
            return last

        watch.add(map(directory.file, CHECKED_LISTS))
        kind = SpeedPerturbedContents if speed_dir else DataDirContents
        contents = kind(run, directory, settings, access, fixing=fix_data_dir)
        parts = settle_parts(request, folder, contents.timeline)
        planned = contents.plan(parts, request.part, watch.sources.of)
        extraction = ExtractionTask(settings, contents.places, measures=True)
        records, work = make_due_parts(run, request, extraction, planned, folder)
        if request.part:
            JoinedRecords(records, records[0].keys).count(run)
            return _summary(run, settings, contents, work)

        watch.begin_joining()
        (written := contents.kept(records)).count(run)
        run.ledger.close(run.utterances)
        warn_of_mixed_rates(run, settings)
        if work["parts_made"] and target.has("vad.scp") and not speed_dir:
            stale = f"{target.file('vad.scp')} is of earlier features. Run featkit vad again."
            run.warnings.once("vad", stale)
        lists = contents.mend(written.keys)
        with folder.indexing(records):
            index.write(written, contents.speakers, lists, run.rates, watch.newest)
            watch.add(index.files(len(records)))
        # The record comes last, since it says that nothing is left to do, nor any part to remove.
        # What was skipped is tried again, and new lists may give the next run another plan.
        is_rewritten = lists and not speed_dir and (fix_data_dir or run.ledger.left_out)
        if not (run.ledger.skipped or is_rewritten):
            watch.remember(_summary(run, settings, contents, work | makers(records)))
    return _summary(run, settings, contents, work)


def _summary(
    run: Run, settings: ExtractionSettings, contents: DataDirContents, work: dict[str, Any]
) -> DirectorySummary:
    fields = summary_fields(run, settings) | work
    fields["filtered"] -= contents.trimmed
    return DirectorySummary(**fields, trimmed=contents.trimmed, lists_to_fix=contents.to_fix)


def _check_arguments(
    features: str, data_dir: PathName, feat_dir: PathName | None, speed_dir: PathName | None
) -> None:
    if features not in FEATURE_KINDS:
        raise unknown_kind_error(features)
    for option, name in (("data-dir", data_dir), ("feat-dir", feat_dir), ("speed-dir", speed_dir)):
        if name == "":
            raise UsageError(f"--{option} is an empty name", "Is a variable not set?")
    if speed_dir and os.path.realpath(speed_dir) == os.path.realpath(data_dir):
        raise UsageError(
            "--speed-dir is the data directory itself", "Name another, such as train_sp."
        )


def _checked(settings: ExtractionSettings, speed_dir: PathName | None) -> ExtractionSettings:
    if settings.output.write_utt2dur or settings.output.write_num_frames:
        raise UsageError("--data-dir writes utt2dur and utt2num_frames itself", "Drop the flag.")
    for name in (x for x, value in vars(settings.output).items() if value and x[:6] == "write_"):
        raise UsageError(f"a data directory has its own lists, and so no {as_flag(name)}")
    if settings.inputs.speed != (1,) and not speed_dir:
        hint = "Name it with --speed-dir, such as data/train_sp."
        raise UsageError("the copies of --speed need a data directory of their own", hint)
    if settings.inputs.speed == (1,) and speed_dir:
        raise UsageError("--speed-dir is for the copies of --speed", "Add --speed 0.9,1,1.1.")
    if settings.inputs.channel == "each":
        hint = "Name each segment's channel in its fifth column, or use AUDIO and OUT."
        raise UsageError("a data directory's lists would not fit the keys of --channel each", hint)
    if settings.inputs.chunk:
        hint = "Write a segments file, or use AUDIO and OUT."
        raise UsageError("a data directory's lists would not fit the pieces of --chunk", hint)
    check(settings.output, ArkWriter)
    return settings
