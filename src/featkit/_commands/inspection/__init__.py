"""What is in a table or a corpus, and whether it is sound."""

import os
from typing import Any

from featkit._commands.inspection import directory
from featkit._commands.inspection.audio import is_audio, survey_audio
from featkit._commands.inspection.comparison import Comparison
from featkit._commands.inspection.features import survey_features
from featkit._commands.inspection.findings import Findings
from featkit._commands.ledger import Progress
from featkit._errors import UsageError
from featkit._inputs.frames import find_frame_rate
from featkit._streams.commands import Commands
from featkit._streams.inputs import Inputs
from featkit._streams.names import Name, optional_name
from featkit._tables.access import Access
from featkit._tables.catalogs import open_catalog
from featkit._tables.values import Policy


def inspect(
    source: Name,
    key: str | None = None,
    *,
    against: Name | None = None,
    tolerance: float | None = None,
    segments: Name | None = None,
    frame_rate: float | None = None,
    frame_shift: float | None = None,
    jobs: int | None = None,
    trust_pickle: bool = False,
    allow_commands: bool = False,
    command_timeout: float | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """What `featkit inspect --json` prints. With a key, its features are under "matrix" too.

    >>> import featkit
    >>> report = featkit.inspect("clips")
    >>> report["kind"], report["utterances"], report["sample_rates"], report["problems"]
    ('audio', 4, {'16000': 4}, [])
    """
    name, findings = os.fspath(source), Findings(progress)
    if tolerance is not None and (against is None or not tolerance >= 0):
        raise UsageError("--tolerance is a difference of zero or more, and only for --against")
    with Commands(command_timeout) as commands:
        inputs = Inputs(commands)
        access = Access(Policy(trust_pickle, allow_commands), inputs, findings)
        lists = directory.lists_in(name)
        if lists and "feats.scp" not in lists:
            name, segments = lists["wav.scp"], segments or lists.get("segments")
        if segments is not None or ("feats.scp" not in lists and is_audio(name)):
            if against is not None:
                raise UsageError(f"--against compares features, and {name} is audio")
            report = survey_audio(name, optional_name(segments), key, jobs, access, findings)
        else:
            rate = find_frame_rate(frame_rate, frame_shift, name, inputs)
            other = None
            if against is not None:
                other = Comparison(open_catalog(os.fspath(against), access), tolerance, findings)
            report = survey_features(open_catalog(name, access), key, rate, other, findings)
        if lists and key is None:
            directory.cross_check(lists, access, findings)
    return {"source": os.fspath(source), **report, "problems": findings.problems}
