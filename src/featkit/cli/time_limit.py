"""`--command-timeout`, for the commands that read tables."""

from featkit.cli import shared
from featkit.cli.flags import Flag


def command_timeout() -> Flag:
    help = "An entry is bad if its command runs longer."
    return shared.number("--command-timeout", "Input", "SECONDS", help)
