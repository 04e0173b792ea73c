"""`featkit inspect`."""

import json
import sys
from typing import Any

import click

from featkit._cli import shared
from featkit._cli.flags import KaldiCommand, flags_of
from featkit._errors import UsageError
from featkit._options.job import ManifestOptions

_PARAMETERS: list[click.Parameter] = [
    *shared.arguments("source", "key?"),
    shared.file("--against", "Input", "Compare with this other table."),
    shared.number(
        "--tolerance",
        "Input",
        "X",
        "The largest difference that --against allows.  [default: what correct programs keep to]",
    ),
    shared.file("--segments", "Input", "The segments of AUDIO, as for fbank."),
    *flags_of(ManifestOptions),
    *shared.frame_rate(),
    *shared.reading(),
    shared.switch("--json", "Output", "Print JSON, with every problem."),
    shared.file("--plot", "Output", "Save KEY's spectrogram as a PNG."),
    shared.jobs(),
]


@click.command(cls=KaldiCommand, usage="IN [KEY]", params=_PARAMETERS)
@click.pass_context
def inspect(context: click.Context, /, plot: str | None, **flags: Any) -> None:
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
    as_json = flags.pop("json")
    if plot is not None and (flags["key"] is None or not plot.lower().endswith(".png")):
        raise UsageError(
            "--plot draws one KEY into a .png file", "Write: inspect IN KEY --plot x.png"
        )
    flags["printed_to"] = "/dev/stdout"
    result = shared.run_job("inspect", "inspection.survey.survey", flags, trusted=False)
    matrix = result.pop("matrix", None)

    from featkit._cli import pictures, tables

    if plot is not None and matrix is not None:
        pictures.save_plot(matrix, result, plot)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        tables.show(result, matrix)
    if result["problems"]:
        sys.stdout.flush()
        context.exit(1)
