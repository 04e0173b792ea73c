"""The steps of --then as programs, and compute-vad."""

import functools
import inspect

from featkit._commands.kaldi.program import (
    KaldiCall,
    KaldiProgram,
    passing_on,
    summary,
    table_in,
    table_out,
)
from featkit._frontend.settings import OutputOptions
from featkit._frontend.steps.files import StepFiles, apply_steps_to_stored
from featkit._frontend.steps.options import ComputeVadOptions
from featkit._frontend.steps.parsing import STEP_PROGRAMS, StepProgram, build_step
from featkit._job.summaries import TableSummary
from featkit._run.tables import TableReader
from featkit._tables.writers import open_writer


def _run(kind: type[StepProgram], call: KaldiCall) -> TableSummary:
    *own, output = call.arguments
    source = own.pop(0 if _comes_second(kind) else -1)
    with call.running(call.given.get("utt2spk", "")) as run:
        table, access = table_out(run, output), run.begin()
        step = build_step(kind(**call.given), own, StepFiles(run.inputs, access.policy))
        reader = TableReader(functools.partial(apply_steps_to_stored, [step]))
        run.feed(
            table_in(run, source, access, on_open=passing_on(table, links=[step])), reader, table
        )
    return summary(run)


def _comes_second(kind: type[StepProgram]) -> bool:
    """Kaldi has the decisions after the features. Left out, they would be taken for OUT."""
    return kind.argument == "[VAD]"


def _tool(kind: type[StepProgram]) -> KaldiProgram:
    usage = "IN VAD OUT" if _comes_second(kind) else f"{kind.argument} IN OUT".strip()
    about = inspect.getdoc(kind) or ""
    fields = {} if _comes_second(kind) else kind.fields()
    return KaldiProgram(kind.name, usage, about, fields, functools.partial(_run, kind))


def _decide(call: KaldiCall) -> TableSummary:
    from featkit._commands.vad import write_vad_decisions  # The steps do without all that it needs.

    source, output = call.arguments
    with call.running() as run:
        writer, options = open_writer(run.outputs, output, None), ComputeVadOptions(**call.given)
        write_vad_decisions(run, source, writer, options, OutputOptions(), as_kaldi=True)
    return summary(run)


_VAD = KaldiProgram(
    "compute-vad",
    "IN OUT",
    "Decide which frames are voiced, as featkit vad does.",
    ComputeVadOptions.fields(),
    _decide,
)
PROGRAMS = [*map(_tool, STEP_PROGRAMS.values()), _VAD]
