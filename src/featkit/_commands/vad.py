"""`featkit vad`: Kaldi's voice activity decisions, from stored features."""

import os
from typing import Any

from featkit._errors import UsageError
from featkit._extraction.provenance import stored_provenance
from featkit._extraction.vad import check_features_for_vad, vad_change
from featkit._frontend.steps.options import ComputeVadOptions
from featkit._io.replacing import VAD_ARCHIVE_FILE
from featkit._io.specifiers import PathName, optional_name
from featkit._job.job import Job
from featkit._job.output import TableOutput
from featkit._job.summaries import TableSummary
from featkit._job.table_source import StoredMatrix, TableSource, all_entries
from featkit._options.declare import pop_fields
from featkit._options.job import ExtractionJobOptions, JobOptions, OutputOptions
from featkit._options.keywords import also_takes
from featkit._tables.frame_times import find_frame_rate
from featkit._tables.readers import open_catalog
from featkit._tables.writer_base import TableWriter
from featkit._tables.writers import open_writer

_ONE_OR_THE_OTHER = "give both the features and an output, or else --data-dir"


@also_takes(ComputeVadOptions, JobOptions)
def compute_vad(
    source: PathName | None = None,
    output: PathName | None = None,
    index: PathName | None = None,
    *,
    data_dir: PathName | None = None,
    feat_dir: PathName | None = None,
    binary: bool = True,
    trust_pickle: bool = False,
    parts: int | None = None,
    part: int | None = None,
    scheduler: str | None = None,
    **flags: Any,
) -> TableSummary:
    """Do what `featkit vad` does: decide for each frame whether it is voiced, by its energy.

    Give a table of features and an output, or else a `data_dir`, which gets a vad.scp.

    >>> import featkit
    >>> _ = featkit.extract_mfcc("clips", "mfcc.ark")
    >>> featkit.compute_vad("mfcc.ark", "vad.ark", vad_energy_threshold=5.5).utterances
    4
    """
    vad_options = ComputeVadOptions(**pop_fields(flags, ComputeVadOptions))
    output_options = OutputOptions(binary=binary)
    options = ExtractionJobOptions(
        device="cpu", parts=parts, part=part, scheduler=scheduler, **flags
    )
    if data_dir is not None:
        if source is not None or output is not None:
            raise UsageError(_ONE_OR_THE_OTHER)
        from featkit._parts.vad import VadTask, vad_of_data_dir

        task = VadTask(vad_options, output_options.binary, trust_pickle)
        return vad_of_data_dir(os.fspath(data_dir), optional_name(feat_dir), options, task)

    if source is None or output is None:
        raise UsageError(_ONE_OR_THE_OTHER)
    if feat_dir is not None:
        raise UsageError("--feat-dir needs --data-dir")
    source, output, index = os.fspath(source), os.fspath(output), optional_name(index)
    if options.is_in_parts:
        from featkit._parts.vad import VadTask, vad_in_parts  # A plain job does without.

        task = VadTask(vad_options, output_options.binary, trust_pickle)
        return vad_in_parts(source, output, index, options, task)

    with Job(options) as job:
        writer = open_writer(job.outputs, output, index, kind=VAD_ARCHIVE_FILE)
        write_vad_decisions(job, source, writer, vad_options, output_options, trust_pickle)
    return job.summary()


def write_vad_decisions(
    job: Job,
    source: str,
    writer: TableWriter,
    vad_options: ComputeVadOptions,
    output_options: OutputOptions,
    trust_pickle: bool = False,
    *,
    as_kaldi: bool = False,
) -> None:
    """Run the whole job, for `featkit vad` and for `featkit kaldi compute-vad`.

    Kaldi's program decides by the first column, whatever that is. So `as_kaldi` only warns of
    features whose first column is not the energy.
    """
    catalog = open_catalog(source, job.begin(source, trust_pickle=trust_pickle))
    provenance = stored_provenance(catalog, source, job.inputs)
    check_features_for_vad(provenance, source, vad_options, job, only_warns=as_kaldi)
    frame_rate = find_frame_rate(None, None, "", job.inputs, provenance=provenance)
    table = TableOutput[StoredMatrix].open(job, writer, output_options, frame_rate.seconds)
    table.remember(provenance.changed_by("vad") if provenance else None)
    job.ledger.total = catalog.known_length()
    job.ledger.filtered_for = "unvoiced"
    decisions = TableSource(all_entries(job, catalog), change=vad_change(vad_options, job.warnings))
    for batch in job.map(decisions, table.encode):
        table.write(batch)
