"""`featkit fbank --data-dir`: the features, statistics and lists of a whole Kaldi data directory.

The work is always done in parts, so that a second run makes only what has changed. `_parts/` has
the machinery, and this module the order of the steps.
"""

import os
from dataclasses import replace
from typing import Any

from featkit._corpus.data_dir import CHECKED_LISTS, DataDir, FixableProblems
from featkit._corpus.utterances import in_chunks
from featkit._errors import UsageError
from featkit._extraction.extractor import warn_of_mixed_rates
from featkit._frontend.kinds import FEATURE_KINDS, unknown_kind_error
from featkit._frontend.resolver import FrontEndOptions
from featkit._frontend.settings import ExtractionSettings
from featkit._io.specifiers import PathName, optional_name
from featkit._job.job import Job
from featkit._job.output import check_output_options
from featkit._options.declare import as_flag
from featkit._options.job import ExtractionJobOptions
from featkit._options.keywords import also_takes
from featkit._parts.data_dir_contents import DataDirContents, SpeedPerturbedContents
from featkit._parts.data_dir_output import DataDirOutput
from featkit._parts.driver import DirectorySummary, PartsDriver, options_for_parts
from featkit._parts.extraction import ExtractionTask, hardware_of, parts_summary
from featkit._parts.files import FeatureFolder
from featkit._parts.records import JoinedRecords
from featkit._parts.up_to_date import UpToDateCache, describe_request
from featkit._tables.ark_writer import ArkWriter


@also_takes(ExtractionJobOptions, FrontEndOptions)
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
    options = options_for_parts(ExtractionJobOptions.pop_from(flags))
    front_end = FrontEndOptions(features, **flags)
    source = DataDir(os.fspath(data_dir))
    target = DataDir(os.fspath(speed_dir or data_dir))

    with Job(options, FixableProblems(source) if fix_data_dir else None) as job:
        # A step of --then must not read these, or it would find other statistics in each run.
        job.outputs.will_replace(target.file("cmvn.scp"), target.file("global_cmvn.stats"))
        cache = UpToDateCache(job, options)
        settings = front_end.resolve(job.inputs, allow_commands=options.allow_commands)
        _check_settings(settings, has_speed_dir=bool(speed_dir))
        access = job.begin(verbose=settings.output.verbose > 0)
        source.check()
        folder = _feature_folder(job, target, optional_name(feat_dir), settings)
        output = DataDirOutput(target, folder, settings, front_end.configs, job.inputs)

        arguments = [source.path, target.path, folder.folder, fix_data_dir, front_end.configs]
        request = describe_request(options, settings, arguments)
        if last_summary := cache.recall(folder.cache_path, request):
            return last_summary

        # Make the parts that are due.
        cache.note_files(map(source.file, CHECKED_LISTS))
        contents_class = SpeedPerturbedContents if speed_dir else DataDirContents
        contents = contents_class(job, source, settings, access, fixing=fix_data_dir)
        driver = PartsDriver(job, options, folder, contents.timeline)
        task = ExtractionTask(settings, contents.locator, measures_recordings=True)
        driver.make_parts(task, in_chunks(contents.locate(driver)), cache.stamper.stamp)
        if not driver.joins:
            [record] = driver.records
            table = driver.join(record.keys)
            return _summary(driver, table, contents, settings)

        # Join them.
        cache.forget_warnings()
        table = driver.join(contents.keys_to_index(driver.records))
        warn_of_mixed_rates(settings.features, table.audio_totals.rates, job.warnings)
        if driver.new_records and target.has("vad.scp") and not speed_dir:
            warning = f"{target.file('vad.scp')} is of earlier features. Run featkit vad again."
            job.warnings.once("vad", warning)
        lists = contents.lists_to_write(table.keys)
        with driver.publishing_index():
            written = output.write(table, contents.output_speakers, lists, cache.newest_input_ns)
            cache.note_files([*written, *output.paths_of_parts(driver.part_count)])
        summary = _summary(driver, table, contents, settings)

        # The cache comes last, since it says that nothing is left to do, not even to remove a part.
        # That is untrue if an utterance is to be tried again, or new lists may give another plan.
        has_new_lists = lists and not speed_dir and (fix_data_dir or job.ledger.left_out)
        if not (job.ledger.skipped or has_new_lists):
            device, backend = hardware_of(driver.records)
            cache.store(
                folder.cache_path, request, replace(summary, device=device, backend=backend)
            )
    return summary


def _feature_folder(
    job: Job, target: DataDir, feat_dir: str | None, settings: ExtractionSettings
) -> FeatureFolder:
    """Name the folder's files as Kaldi does, and refuse a step that reads its statistics."""
    features = settings.features
    kind = f"{features.name}_pitch" if getattr(features, "with_pitch", False) else features.name
    folder = FeatureFolder(target.path, feat_dir, kind, job.outputs.disk)
    job.outputs.will_replace(folder.cmvn_path)
    job.inputs.guard_again(*(step.table.names[0] for step in features.then_steps if step.table))
    return folder


def _summary(
    driver: PartsDriver,
    table: JoinedRecords,
    contents: DataDirContents,
    settings: ExtractionSettings,
) -> DirectorySummary:
    summary = parts_summary(driver, table.audio_totals, settings)
    # The ledger counts trimmed utterances among the filtered ones. The summary tells them apart.
    summary = replace(summary, filtered=summary.filtered - contents.trimmed)
    return DirectorySummary(
        **vars(summary), trimmed=contents.trimmed, lists_to_fix=contents.lists_to_fix
    )


def _check_arguments(
    features: str, data_dir: PathName, feat_dir: PathName | None, speed_dir: PathName | None
) -> None:
    if features not in FEATURE_KINDS:
        raise unknown_kind_error(features)
    for flag, name in (("data-dir", data_dir), ("feat-dir", feat_dir), ("speed-dir", speed_dir)):
        if name == "":
            raise UsageError(f"--{flag} is an empty name", "Is a variable not set?")
    if speed_dir and os.path.realpath(speed_dir) == os.path.realpath(data_dir):
        raise UsageError(
            "--speed-dir is the data directory itself", "Name another, such as train_sp."
        )


def _check_settings(settings: ExtractionSettings, *, has_speed_dir: bool) -> None:
    """Refuse the options whose outputs or keys would not fit a data directory."""
    inputs, output = settings.inputs, settings.output
    if output.write_utt2dur or output.write_num_frames:
        raise UsageError("--data-dir writes utt2dur and utt2num_frames itself", "Drop the flag.")
    for name in output.fields():
        if name.startswith("write_") and getattr(output, name):
            raise UsageError(f"a data directory has its own lists, and so no {as_flag(name)}")
    if inputs.speed != (1,) and not has_speed_dir:
        hint = "Name it with --speed-dir, such as data/train_sp."
        raise UsageError("the copies of --speed need a data directory of their own", hint)
    if inputs.speed == (1,) and has_speed_dir:
        raise UsageError("--speed-dir is for the copies of --speed", "Add --speed 0.9,1,1.1.")
    if inputs.channel == "each":
        hint = "Name each segment's channel in its fifth column, or use AUDIO and OUT."
        raise UsageError("a data directory's lists would not fit the keys of --channel each", hint)
    if inputs.chunk:
        hint = "Write a segments file, or use AUDIO and OUT."
        raise UsageError("a data directory's lists would not fit the pieces of --chunk", hint)
    check_output_options(output, ArkWriter)
