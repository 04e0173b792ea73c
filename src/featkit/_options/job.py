"""The options for corpora that are laid out in a way of their own."""

from featkit._options.declare import Options, option, option_group

NO_COLUMN = "none"


def _column(holds: str) -> str:
    return option("", f"The column or field with {holds}.", in_kaldi=False)


@option_group
class ManifestOptions(Options):
    """Manifests"""

    audio_root: str = option(
        "",
        "The folder that relative paths start from, and that $data_root is. OLD=NEW moves the "
        "paths that start with OLD.",
        in_kaldi=False,
    )
    key_column: str = _column("the key")
    audio_column: str = _column("the audio or its path")
    text_column: str = _column("the transcript; a.b is b within a")
    speaker_column: str = _column("the speaker")
    start_column: str = _column("the start in seconds")
    end_column: str = _column("the end in seconds")
