"""What is in a table or a corpus, and whether it is sound."""

import os
from typing import Any

from featkit._commands.inspection import directory
from featkit._commands.inspection.audio import survey_audio
from featkit._commands.inspection.comparison import Comparison
from featkit._commands.inspection.features import survey_features
from featkit._commands.inspection.findings import Findings
from featkit._errors import DataError, UsageError
from featkit._inputs.corpus import Corpus
from featkit._inputs.data_dir import lists_in
from featkit._inputs.extras import Wanted
from featkit._inputs.frames import find_frame_rate
from featkit._inputs.options import ManifestOptions
from featkit._inputs.probes import holds_audio
from featkit._options.declare import take
from featkit._options.keywords import also_takes
from featkit._rows import whole
from featkit._run.origins import refuse_mixed_front_ends, stored_provenance
from featkit._run.run import Run
from featkit._run.settings import RunFlags
from featkit._streams.lines import Problems
from featkit._streams.names import Name, optional_name, parse_read
from featkit._streams.permission import HOW_TO_ALLOW
from featkit._tables.catalogs import open_catalog
from featkit._tables.provenance import Provenance


def survey(
    source: Name,
    key: str | None = None,
    *,
    against: Name | None = None,
    tolerance: float | None = None,
    segments: Name | None = None,
    frame_rate: float | None = None,
    frame_shift: float | None = None,
    trust_pickle: bool = False,
    printed_to: str = "",
    **flags: Any,
) -> dict[str, Any]:
    """As `inspect`, but a long matrix is left as rows. The file that it is `printed_to` is no
    input."""
    name, findings = os.fspath(source), Findings()
    if tolerance is not None and (against is None or not tolerance >= 0):
        raise UsageError("--tolerance is a difference of zero or more, and only for --against")
    options = ManifestOptions(**take(flags, ManifestOptions))
    with Run(RunFlags(**flags), Problems(findings.add)) as run:
        run.outputs.will_replace(printed_to)
        access, lists = run.begin(trust_pickle=trust_pickle), lists_in(name)
        not_run = set[str]()
        if key is None and against is None:  # Those two cannot do without the data.
            access.gate.passed_over = not_run
        if lists and "feats.scp" not in lists:
            name, segments = lists["wav.scp"], segments or lists.get("segments")
        if segments is not None or (
            "feats.scp" not in lists
            and (options != ManifestOptions() or holds_audio(name, access, options))
        ):
            if against is not None:
                raise UsageError(f"--against compares features, and {name} is audio")
            corpus = Corpus(parse_read(name), optional_name(segments), access, options, Wanted())
            report = survey_audio(run, corpus, key, options, findings)
        else:
            catalog, other = open_catalog(name, access), None
            provenance = stored_provenance(catalog, name, run.inputs)
            rate = find_frame_rate(frame_rate, frame_shift, name, run.inputs, provenance=provenance)
            if against is not None:
                other = Comparison(
                    open_catalog(os.fspath(against), access), tolerance, run.pool.map
                )
            report = survey_features(run, catalog, key, rate, other, findings)
            try:
                refuse_mixed_front_ends(catalog, run.inputs)
            except DataError as error:
                findings.add(error.message)
            report["front_end"] = provenance and _front_end(provenance)
        if lists and key is None:
            directory.cross_check(lists, access, findings)
    if not_run:
        findings.add(_unchecked(not_run))
    report |= {"commands_not_run": len(not_run), "problems": findings.problems}
    return {"source": os.fspath(source), **report}


def _front_end(provenance: Provenance) -> dict[str, Any]:
    fields = {name: getattr(provenance, name) for name in ("features", "preset", "config")}
    return fields | {"changes": list(provenance.changes), "is_padded": bool(provenance.padding)}


def _unchecked(commands: set[str]) -> str:
    count = f"{len(commands):,} shell commands were" if len(commands) > 1 else "1 shell command was"
    return f"{count} not run, so the data behind that is unchecked: {min(commands)}. {HOW_TO_ALLOW}"


@also_takes(
    survey, ManifestOptions, RunFlags, without=("skip_bad", "rejects", "no_sync", "printed_to")
)
def inspect(source: Name, key: str | None = None, **flags: Any) -> dict[str, Any]:
    """What `featkit inspect --json` prints. With a key, its features are under "matrix" too.

    >>> import featkit
    >>> report = featkit.inspect("clips")
    >>> report["kind"], report["utterances"], report["sample_rates"], report["problems"]
    ('audio', 4, {'16000': 4}, [])
    """
    report = survey(source, key, **flags)
    return report | ({"matrix": whole(report["matrix"])} if "matrix" in report else {})
