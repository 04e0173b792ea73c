"""The commands on stored features: convert, slice, cmvn, vad, pack and inspect.

Each is a list of parameters, a docstring that is its help, and a call of the public function of
the same purpose. A flag's name, with underscores, is that function's keyword.
"""

import json
import sys
from typing import Any

import click

import featkit
from featkit._cli import common_flags as common
from featkit._cli.flags import Flag, KaldiCommand, config_of_flags, flags_of
from featkit._cli.running import describe_audio, describe_parts, print_summary, run_job
from featkit._errors import UsageError
from featkit._frontend.options import ThenOptions
from featkit._frontend.steps.options import ComputeVadOptions
from featkit._job.summaries import Summary, TableSummary
from featkit._options.job import ManifestOptions


def _convert_params() -> list[click.Parameter]:
    return [
        *common.arguments("source", "output", "index?"),
        common.file(
            "--keys", "Input", "Take only the keys that start this file's lines, in IN's order."
        ),
        Flag(
            "--relocate",
            heading="Input",
            metavar="OLD=NEW",
            multiple=True,
            help="The files that an scp or cuts name under OLD have moved to NEW. May be repeated.",
        ),
        common.switch("--htk-in", "Input", "Every value is HTK's, also inside an archive."),
        common.switch("--sphinx-in", "Input", "Every value is Sphinx's."),
        *common.frame_rate(" For --write-utt2dur and HTK."),
        *common.table_input(),
        common.file(
            "--cmvn", "CMVN", "Subtract the means of these statistics: global, or a table."
        ),
        common.file(
            "--utt2spk", "CMVN", "The speaker of each utterance, for statistics by speaker."
        ),
        common.switch("--norm-vars", "CMVN", "Divide by the standard deviations too."),
        *flags_of(ThenOptions),
        *common.table_output(),
        common.jobs(),
        config_of_flags(),
        *common.ignored_kaldi_flags(),
    ]


@click.command("convert", cls=KaldiCommand, usage="IN OUT [OUT_SCP]", make_params=_convert_params)
def convert_command(relocate: tuple[str, ...], **flags: Any) -> None:
    """Copy features to another format, as copy-feats does.

    IN is a Kaldi read specifier, - for standard input, x.ark, x.scp, x.npy, x.npz, x.pkl, x.pt, a
    data directory, a folder with a file for each key, x.parquet, or lhotse's cuts or Shar with
    stored features. OUT is an archive or a Kaldi specifier, npy:DIR, pickle:DIR, htk:DIR,
    x.parquet, x.npz, x.pkl, x.pt or x.npy. An OUT that ends in .scp is only an index into IN, and
    copies nothing.

    \b
    Examples:
      featkit convert --compress feats.scp small.ark small.scp
      featkit convert --dtype float16 --cmvn global_cmvn feats.scp feats.npz
      featkit convert --then add-deltas --then 'splice-feats --left-context=2' feats.scp wide.ark
      featkit convert feats.ark feats.scp
      featkit convert --relocate /old/exp=/new/exp feats.scp moved.scp
    """
    flags["relocate"] = dict(map(_parse_relocation, relocate))
    print_summary("convert", run_job("convert", featkit.convert, flags))


def _parse_relocation(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise UsageError("--relocate takes OLD=NEW", "For example: --relocate /old/exp=/new/exp.")
    return old, new


def _slice_params() -> list[click.Parameter]:
    return [
        *common.arguments("source", "segments", "output", "index?"),
        Flag(
            "--rule",
            heading="Cutting",
            metavar="NAME",
            help="How times become frames: kaldi as extract-feature-segments, ranges as "
            "subsegment_data_dir.sh, or captions for a caption list.  [default: kaldi]",
        ),
        common.number(
            "--frame-length",
            "Cutting",
            "MS",
            "For the rule kaldi.  [default: from IN's record, else 25]",
        ),
        common.switch(
            "--snip-edges",
            "Cutting",
            "For the rule kaldi: drop frames that cross the end.  "
            "[default: from IN's record, else true]",
        ),
        common.number(
            "--min-segment-length", "Cutting", "X", "Leave out slices of up to so many seconds."
        ),
        Flag(
            "--columns", heading="Cutting", metavar="LIST", help="Keep only these, such as 0-12,40."
        ),
        *common.frame_rate(),
        *common.front_end_of_input(
            "if featkit did not write it: for the frame rate, length and edges"
        ),
        *common.table_input(),
        *common.table_output(),
        common.jobs(),
        *common.ignored_kaldi_flags(),
    ]


@click.command(
    "slice", cls=KaldiCommand, usage="IN SEGMENTS OUT [OUT_SCP]", make_params=_slice_params
)
def slice_command(**flags: Any) -> None:
    """Cut stored features by time.

    IN and OUT are as for convert. SEGMENTS has lines of KEY RECORDING START END, in seconds. With
    --rule captions it has ID, START, END and a sentence between tabs, and the keys are ID-0000,
    ID-0001 and so on. An OUT that ends in .scp gets ranges into IN, and copies nothing.

    \b
    Examples:
      featkit slice feats.scp segments out.ark out.scp
      featkit slice --rule ranges feats.scp segments ranges.scp
      featkit slice --rule captions --frame-rate 5 videos/ captions.tsv npy:slices
    """
    summary = run_job("slice", featkit.slice_features, flags)
    details = f"; {summary.frame_rate:g} frames a second, from {summary.frame_rate_origin}"
    print_summary("slice", summary, details=details)


def _cmvn_params() -> list[click.Parameter]:
    return [
        *common.arguments("source", "output", "index?"),
        common.file("--utt2spk", "Input", "Gather statistics by speaker."),
        *common.table_input(),
        *common.front_end(
            "Audio",
            preset_help="As for fbank.",
            model_help="As for fbank.",
            config_help="As for fbank.",
        ),
        *common.audio_input(),
        Flag(
            "--format",
            heading="Output",
            metavar="NAME",
            words=("kaldi", "wenet", "espnet", "funasr"),
            help="kaldi, wenet, espnet or funasr.  "
            "[default: by OUT: .json, .npz, .mvn, else kaldi]",
        ),
        common.switch("--binary", "Output", "If false, a plain OUT is text."),
        *common.bad_utterances(),
        common.no_sync(),
        common.jobs(),
        *common.ignored_kaldi_flags(),
    ]


@click.command("cmvn", cls=KaldiCommand, usage="IN OUT [OUT_SCP]", make_params=_cmvn_params)
def cmvn_command(**flags: Any) -> None:
    """Gather the statistics for mean and variance normalisation.

    IN is as for convert, or it is AUDIO as for fbank, with any of fbank's or mfcc's options: then
    no features are stored. OUT gets global statistics, in the --format of Kaldi, WeNet, ESPnet or
    FunASR. With --utt2spk it is a table by speaker. An ark: specifier without --utt2spk is a table
    by utterance, as in Kaldi. Apply any of them with convert --cmvn. Of cuts that have both, the
    stored features are used, unless an option for audio such as --preset is given.

    \b
    Examples:
      featkit cmvn feats.scp global_cmvn.json
      featkit cmvn --preset espnet wav.scp feats_stats.npz
      featkit cmvn --utt2spk utt2spk feats.scp cmvn.ark cmvn.scp
    """
    summary = run_job("cmvn", featkit.compute_cmvn, flags)
    print_summary("cmvn", summary, details=_describe_features(summary))


def _describe_features(summary: TableSummary) -> str:
    """Whether cmvn or pack has computed its features, or has taken those that a corpus stores."""
    if isinstance(summary, Summary):
        return f"; computed from the audio; preset {summary.preset}{describe_audio(summary)}"
    return f"; stored features: {summary.stored_features}" if summary.stored_features else ""


def _vad_params() -> list[click.Parameter]:
    return [
        *common.arguments("source?", "output?", "index?"),
        *flags_of(ComputeVadOptions),
        Flag(
            "--data-dir",
            heading="Data directory",
            metavar="DIR",
            help="Read its feats.scp, and leave vad.scp in it. A second run does only what is "
            "missing or stale.",
        ),
        common.feat_dir(),
        *common.parts(),
        *common.table_input(),
        common.switch(
            "--binary", "Output", "If false, a plain OUT is a text archive.  [default: true]"
        ),
        *common.bad_utterances(),
        common.no_sync(),
        common.jobs(),
        config_of_flags(),
        *common.ignored_kaldi_flags(),
    ]


@click.command(
    "vad", cls=KaldiCommand, usage="(IN OUT [OUT_SCP] | --data-dir DIR)", make_params=_vad_params
)
def vad_command(**flags: Any) -> None:
    """Decide which frames are voiced, as compute-vad does.

    IN holds features whose first column is the log energy, as that of mfcc is. OUT gets vectors of
    ones and zeros. Both are as for convert. To keep the voiced frames, use --then
    select-voiced-frames.

    \b
    Examples:
      featkit vad mfcc.scp vad.ark vad.scp
      featkit vad --config=conf/vad.conf --data-dir data/train --feat-dir mfcc
    """
    summary = run_job("vad", featkit.compute_vad, flags)
    parts = describe_parts(summary, flags["part"])
    print_summary("vad", summary, filtered_as="unvoiced", more_counts=parts)


def _pack_params() -> list[click.Parameter]:
    return [
        *common.arguments("source", "output"),
        common.file("--text", "Input", "Transcripts: lines of KEY WORDS."),
        common.file(
            "--labels", "Input", "A label for each key, such as utt2spk; or a sequence of integers."
        ),
        common.file("--captions", "Input", "Cut IN by this caption list, as slice does."),
        *common.frame_rate(" For --captions it is never assumed."),
        *common.front_end_of_input("for the pack to record, or that is to be computed from audio"),
        *common.table_input(),
        *common.audio_input(without=("frame_shift", "seed")),
        common.file("--global-cmvn", "Audio", "As for fbank."),
        common.file(
            "--vocab", "Vocabulary", "A token on each line.  [default: built from the text]"
        ),
        common.text("--unit", "Vocabulary", "NAME", "word or char.  [default: word]"),
        common.text("--start-token", "Vocabulary", "WORD", "[default: <s>]"),
        common.text("--end-token", "Vocabulary", "WORD", "[default: </s>]"),
        common.text("--unknown-token", "Vocabulary", "WORD", "[default: <unk>]"),
        common.text(
            "--shard-size",
            "Output",
            "SIZE",
            "The most bytes in a shard, such as 500M.  [default: 1G]",
        ),
        common.switch("--shuffle", "Output", "Mix the records across the shards.  [default: true]"),
        common.number("--seed", "Output", "N", "Seeds the shuffle.  [default: 0]"),
        *common.table_output(),
        common.jobs(),
    ]


@click.command("pack", cls=KaldiCommand, usage="IN OUT_DIR", make_params=_pack_params)
def pack_command(**flags: Any) -> None:
    """Join features, text and labels into a folder to train on.

    IN is as for convert, or it is AUDIO as for fbank, with any of fbank's or mfcc's options: then a
    manifest's speakers are the labels. OUT_DIR gets tar shards, which WebDataset reads in order,
    and a manifest, through which featkit reads any record at random. A pack can be moved, and is an
    IN itself. It holds float32, float16 with --dtype, or a byte a value with --compress. Of cuts
    that have both, the stored features are packed, unless an option such as --preset is given.

    \b
    Examples:
      featkit pack --text text --labels utt2spk feats.scp pack
      featkit pack --preset whisper --pad-to 0 cuts.jsonl.gz pack
      featkit pack --captions captions.tsv --frame-rate 5 --dtype float16 videos/ pack
    """
    summary = run_job("pack", featkit.pack, flags)
    details = _describe_features(summary)
    if summary.unknown_share:
        details += f"; {summary.unknown_share:.2%} of the tokens unknown"
    print_summary("pack", summary, details=details)


def _inspect_params() -> list[click.Parameter]:
    return [
        *common.arguments("source", "key?"),
        common.switch("--audio", "Input", "Read the audio of an IN that has stored features too."),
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
