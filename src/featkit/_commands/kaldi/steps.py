"""Each step of --then as the program that it is named for, and compute-vad."""

import functools
import inspect

from featkit._commands.kaldi.program import (
    KaldiCall,
    KaldiProgram,
    open_kaldi_input,
    open_kaldi_output,
    write_changed,
)
from featkit._frontend.steps.base import StepProgram
from featkit._frontend.steps.files import StepFiles
from featkit._frontend.steps.options import ComputeVadOptions
from featkit._frontend.steps.parsing import STEP_PROGRAMS, build_step
from featkit._job.summaries import TableSummary
from featkit._job.table_source import provenance_after_steps
from featkit._options.job import OutputOptions
from featkit._tables.writers import open_writer


def _program_of_step(step_type: type[StepProgram]) -> KaldiProgram:
    takes_vad = _takes_vad_after_features(step_type)
    return KaldiProgram(
        name=step_type.name,
        usage="IN VAD OUT" if takes_vad else f"{step_type.argument} IN OUT".strip(),
        help=inspect.getdoc(step_type) or "",
        fields={} if takes_vad else step_type.fields(),
        function=functools.partial(_run_step, step_type),
    )


def _takes_vad_after_features(step_type: type[StepProgram]) -> bool:
    """Kaldi's select-voiced-frames has its table after IN, and the others have theirs before it.

    As a step it can also decide by itself, and has options for that. As a program it cannot, since
    a VAD that was left out could not be told from OUT.
    """
    return step_type.argument == "[VAD]"


def _run_step(step_type: type[StepProgram], call: KaldiCall) -> TableSummary:
    if _takes_vad_after_features(step_type):
        source, *step_arguments, output = call.arguments
    else:
        *step_arguments, source, output = call.arguments
    with call.job(call.given.get("utt2spk", "")) as job:
        table = open_kaldi_output(job, output)
        access = job.begin()
        files = StepFiles(job.inputs, access.policy)
        steps = [build_step(step_type(**call.given), step_arguments, files)]
        entries, provenance = open_kaldi_input(job, source, access)
        table.remember(provenance_after_steps(provenance, steps))
        write_changed(job, entries, lambda matrix: matrix.after_steps(steps), table)
    return job.summary()


def _compute_vad(call: KaldiCall) -> TableSummary:
    from featkit._commands.vad import write_vad_decisions  # The steps start sooner without it.

    source, output = call.arguments
    with call.job() as job:
        writer = open_writer(job.outputs, output, None)
        options = ComputeVadOptions(**call.given)
        write_vad_decisions(job, source, writer, options, OutputOptions(), as_kaldi=True)
    return job.summary()


PROGRAMS = [
    *map(_program_of_step, STEP_PROGRAMS.values()),
    KaldiProgram(
        name="compute-vad",
        usage="IN OUT",
        help="Decide which frames are voiced, as featkit vad does.",
        fields=ComputeVadOptions.fields(),
        function=_compute_vad,
    ),
]
