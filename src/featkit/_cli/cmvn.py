"""`featkit cmvn`."""

from typing import Any

import click

from featkit._cli import shared
from featkit._cli.flags import KaldiCommand

_PARAMETERS: list[click.Parameter] = [
    *shared.arguments("source", "output", "index?"),
    shared.file("--utt2spk", "Input", "Gather statistics by speaker."),
    *shared.reading(),
    shared.switch("--binary", "Output", "If false, a plain OUT is text."),
    *shared.leaving_out(),
    shared.jobs(),
    *shared.kaldis_standard_flags(),
]


@click.command(cls=KaldiCommand, usage="IN OUT [OUT_SCP]", params=_PARAMETERS)
def cmvn(**flags: Any) -> None:
    """Gather the statistics for mean and variance normalisation.

    IN is as for convert. OUT gets Kaldi's global statistics, or WeNet's if it ends in .json. With
    --utt2spk it is a table by speaker. An ark: specifier without --utt2spk is a table by utterance,
    as in Kaldi. Apply any of them with convert --cmvn.

    \b
    Examples:
      featkit cmvn feats.scp global_cmvn.json
      featkit cmvn --utt2spk utt2spk feats.scp cmvn.ark cmvn.scp
    """
    shared.summarise("cmvn", shared.run_job("cmvn", "cmvn.compute_cmvn", flags))
