"""`featkit inspect`, which prints a report as JSON or through `inspect_display`."""

import json
import sys
from typing import Any

import click

from featkit._cli import common_flags as common
from featkit._cli.flags import KaldiCommand, flags_of
from featkit._cli.running import run_job
from featkit._errors import UsageError
from featkit._options.job import ManifestOptions


def _inspect_params() -> list[click.Parameter]:
    return [
        *common.arguments("source", "key?"),
        common.file("--against", "Input", "Compare with this other table."),
        common.number(
            "--tolerance",
            "Input",
            "X",
            "The largest difference that --against allows.  "
            "[default: what correct programs keep to]",
        ),
        common.file("--segments", "Input", "The segments of AUDIO, as for fbank."),
        *flags_of(ManifestOptions),
        *common.frame_rate(),
        *common.table_input(),
        common.switch("--json", "Output", "Print JSON, with every problem."),
        common.file("--plot", "Output", "Save KEY's spectrogram as a PNG."),
        common.jobs(),
    ]


@click.command("inspect", cls=KaldiCommand, usage="IN [KEY]", make_params=_inspect_params)
def inspect_command(plot: str | None, **flags: Any) -> None:
    """Say what is in a table or a corpus, and whether it is sound.

    IN is as for convert, or a data directory, or AUDIO as for fbank, in a file or folder. All of it
    is read; with a KEY only that, and its spectrogram is drawn. A problem means exit status 1.
    Shell commands inside files are run only with --allow-commands.

    \b
    Examples:
      featkit inspect data/train
      featkit inspect feats.scp spk1-utt1 --plot utt1.png
      featkit inspect ours.ark --against kaldi.ark
    """
    from featkit._commands.inspection.survey import survey

    as_json = flags.pop("json")
    if plot is not None and (flags["key"] is None or not plot.lower().endswith(".png")):
        raise UsageError(
            "--plot draws one KEY into a .png file", "Write: inspect IN KEY --plot x.png"
        )
    flags["printed_to"] = "/dev/stdout"
    # inspect is how a user looks at files from a stranger, so by default it runs none of them.
    report = run_job("inspect", survey, flags, default_permission=False)
    matrix = report.pop("matrix", None)

    from featkit._cli import inspect_display

    if plot is not None and matrix is not None:
        inspect_display.save_plot(matrix, report, plot)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        inspect_display.print_report(report, matrix)
    if report["problems"]:
        sys.stdout.flush()
        click.get_current_context().exit(1)
