"""Which shell commands may run.

A command that the user types as an argument always runs. One that stands inside a file runs only
if files of that sort are trusted, since the file may have been downloaded:

    allow_commands   wav.scp, scp, shard list   manifest, Parquet, config   the default of
    False            refused                    refused                     Python, inspect
    "lists"          runs                       refused                     the other commands
    True             runs                       runs

Below, `is_in_list` says that a command stands in a file of the first sort.
"""

from typing import Literal

from featkit._errors import JobError, with_location

AllowCommands = bool | Literal["lists"]

ALLOW_COMMANDS_HINT = (
    "If you trust this file, give --allow-commands, or in Python allow_commands=True."
)


def may_run_command(allowed: AllowCommands, *, is_in_list: bool) -> bool:
    """Look up the table above. Any value that is not in the table allows nothing."""
    if isinstance(allowed, str):
        return allowed == "lists" and is_in_list
    return allowed is True


def command_refused_error() -> JobError:
    """This error ends the job, since --skip-bad would otherwise leave out every such utterance."""
    return JobError("it is a command for the shell, and was not run", ALLOW_COMMANDS_HINT)


class CommandGate:
    """A reader asks the gate about each command that it finds in a file.

    A refused command raises an error. `inspect` instead goes on without such commands and reports
    them, which it asks for by setting `refused_places` to a set.
    """

    def __init__(self, allowed: AllowCommands) -> None:
        self.allowed = allowed
        self.refused_places: set[str] | None = None

    def admits(self, place: str, *, is_in_list: bool) -> bool:
        """Whether the command at `place`, such as `wav.scp:12`, may run."""
        if may_run_command(self.allowed, is_in_list=is_in_list):
            return True
        if self.refused_places is None:
            raise with_location(command_refused_error(), place)
        self.refused_places.add(place)
        return False
