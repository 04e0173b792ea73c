"""The steps of --then as programs, and compute-vad."""

import functools
import inspect

from featkit._commands.kaldi.base import Call, Tool, passing_on, summary, table_in, table_out
from featkit._features.then.links import link
from featkit._features.then.options import DecisionOptions
from featkit._features.then.programs import STEPS, Program
from featkit._run.settings import OutputOptions
from featkit._run.summaries import TableSummary
from featkit._run.tables import TableReader
from featkit._run.then import StepFiles, followed
from featkit._tables.writers import open_writer


def _run(kind: type[Program], call: Call) -> TableSummary:
    *own, output = call.arguments
    source = own.pop(0 if _comes_second(kind) else -1)
    with call.running(call.given.get("utt2spk", "")) as run:
        table, access = table_out(run, output), run.begin()
        step = link(kind(**call.given), own, StepFiles(run.inputs, access.policy))
        reader = TableReader(functools.partial(followed, [step]))
        run.feed(
            table_in(run, source, access, on_open=passing_on(table, links=[step])), reader, table
        )
    return summary(run)


def _comes_second(kind: type[Program]) -> bool:
    """Kaldi has the decisions after the features. Left out, they would be taken for OUT."""
    return kind.argument == "[VAD]"


def _tool(kind: type[Program]) -> Tool:
    usage = "IN VAD OUT" if _comes_second(kind) else f"{kind.argument} IN OUT".strip()
    about = inspect.getdoc(kind) or ""
    fields = {} if _comes_second(kind) else kind.fields()
    return Tool(kind.name, usage, about, fields, functools.partial(_run, kind))


def _decide(call: Call) -> TableSummary:
    from featkit._commands.vad import decide  # The steps do without all that it needs.

    source, output = call.arguments
    with call.running() as run:
        writer, options = open_writer(run.outputs, output, None), DecisionOptions(**call.given)
        decide(run, source, writer, options, OutputOptions(), as_kaldi=True)
    return summary(run)


_VAD = Tool(
    "compute-vad",
    "IN OUT",
    "Decide which frames are voiced, as featkit vad does.",
    DecisionOptions.fields(),
    _decide,
)
TOOLS = {tool.name: tool for tool in (*map(_tool, STEPS.values()), _VAD)}
