"""The command line: flags, progress and messages. A module for each command."""
