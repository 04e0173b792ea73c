"""Kaldi's voice activity decisions, from stored features."""

import os
from typing import Any

from featkit._commands.vad.deciding import check_features, deciding
from featkit._errors import UsageError
from featkit._features.then.options import DecisionOptions
from featkit._inputs.frames import find_frame_rate
from featkit._options.declare import take
from featkit._options.keywords import also_takes
from featkit._run.origins import FromTable, stored_provenance
from featkit._run.output import open_output
from featkit._run.run import Run
from featkit._run.settings import OutputOptions, RunFlags
from featkit._run.summaries import TableSummary
from featkit._run.tables import TableReader, matrices
from featkit._streams.names import Name, optional_name
from featkit._streams.replacing import DECISIONS
from featkit._tables.base import TableWriter
from featkit._tables.catalogs import open_catalog
from featkit._tables.writers import open_writer


@also_takes(DecisionOptions, RunFlags)
def compute_vad(
    source: Name | None = None,
    output: Name | None = None,
    index: Name | None = None,
    *,
    data_dir: Name | None = None,
    feat_dir: Name | None = None,
    binary: bool = True,
    trust_pickle: bool = False,
    parts: int | None = None,
    part: int | None = None,
    scheduler: str | None = None,
    **flags: Any,
) -> TableSummary:
    """Do what `featkit vad` does.

    >>> import featkit
    >>> _ = featkit.extract_mfcc("clips", "mfcc.ark")
    >>> featkit.compute_vad("mfcc.ark", "vad.ark", vad_energy_threshold=5.5).utterances
    4
    """
    options, stored = DecisionOptions(**take(flags, DecisionOptions)), OutputOptions(binary=binary)
    if (source is None, output is None) != (data_dir is not None,) * 2:
        raise UsageError("give both the features and an output, or else --data-dir")
    if data_dir is None and feat_dir is not None:
        raise UsageError("--feat-dir needs --data-dir")
    name, target = (
        os.fspath(source or data_dir or ""),
        (optional_name(output), optional_name(index)),
    )
    if target[0] is None or {parts, part, scheduler} != {None}:
        from featkit._commands.vad.parts import Deciding, in_parts  # Most runs need none of it.
        from featkit._run.request import Request

        request = Request(None, device="cpu", parts=parts, part=part, scheduler=scheduler, **flags)
        work = Deciding(options, stored, trust_pickle)
        return in_parts(name, *target, optional_name(feat_dir), request, work)
    with Run(RunFlags(**flags)) as run:
        decide(
            run,
            name,
            open_writer(run.outputs, target[0], target[1], kind=DECISIONS),
            options,
            stored,
            trust_pickle,
        )
    return TableSummary(**run.counts())


def decide(
    run: Run,
    source: str,
    writer: TableWriter,
    options: DecisionOptions,
    stored: OutputOptions,
    trust_pickle: bool = False,
    *,
    as_kaldi: bool = False,
) -> None:
    """Kaldi's program decides by the first column, whatever that is."""
    catalog = open_catalog(source, run.begin(source, trust_pickle=trust_pickle))
    provenance = stored_provenance(catalog, source, run.inputs)
    check_features(provenance, source, options, run, only_warns=as_kaldi)
    rate = find_frame_rate(None, None, "", run.inputs, provenance=provenance)
    origin = FromTable(provenance and provenance.changed_by("vad"))
    table = open_output(run, writer, stored, rate.seconds, origin=origin)
    run.ledger.total, run.ledger.filtered_for = catalog.known_length(), "unvoiced"
    run.feed(matrices(run, catalog), TableReader(deciding(options, run.warnings)), table)
