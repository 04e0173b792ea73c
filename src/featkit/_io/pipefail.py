"""Make a shell command fail when any program of a pipeline does, in plain POSIX sh.

The shell reports only the status of a pipeline's last program. bash's `pipefail` reports the
others, but it cannot tell a failure from a program that stopped because the next one had read all
that it wanted: in `ffmpeg -v quiet … | sox … trim 0 5`, ffmpeg exits with 1 and says nothing.

So each program, or stage, is put in a wrapper that holds its pipes open after it has ended:

- After a stage has ended, its wrapper reads once more from its input, and only then closes that.
  The pipe therefore breaks only if the stage has left some input unread.
- After a stage has failed, its wrapper writes a newline to its output. If that write fails, the
  pipe was broken, and the stage is forgiven. Otherwise the failure is the stage's own.
"""

import re
import shlex
from collections.abc import Container

from featkit._io.processes import STAGE_FAILED

# All on one line, so that the shell's messages keep their line numbers.
_FUNCTIONS = (
    # Before a pipeline. A `set -e` must apply to the stages, but not end their wrappers. An output
    # that is closed could not be copied to a spare descriptor.
    "_featkit_start() { _featkit_e=+e; case $- in *e*) _featkit_e=-e; esac; "
    "{ true 9>&1; } 2>/dev/null || exec >/dev/null; }; "
    # After any stage but the first.
    "_featkit_drain() { PATH=$PATH:/usr/bin:/bin; exec dd bs=65536 count=1 >/dev/null 2>&1; }; "
    # After any stage but the last: its status, the descriptor for statuses, and its text.
    "_featkit_check() { trap '' PIPE; if [ $1 != 0 ] && echo 2>/dev/null; then echo $1 >&$2; "
    f"""printf '{STAGE_FAILED}`%s` exited with status %s\\n' "$3" $1 >&2; fi; }}; """
    # After the last stage: its status.
    "_featkit_last() { [ $1 = 0 ] || exit $1; _featkit_drain; }; "
    # After a pipeline: the last stage's status, which a `||` may handle, and those of the others.
    '_featkit_end() { [ $1 = 0 ] && [ "$2" ] && exit ${2%%[!0-9]*}; return $1; }; '
)
_LONGEST_NAME = 80  # characters of a stage that a message quotes

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_OPERATOR = re.compile(r"\|[|&]?|&&|&(?!>)|;;|<<|[;()\n]|\Z")
# Pieces of a word that nest nothing. A redirection counts as a word.
_QUOTED = r"\\.|`(?:\\.|[^`\\])*`|\$(?![({])"
_IN_WORD = re.compile(rf"""{_QUOTED}|'[^']*'|>\||[<>]&|&?>|<(?!<)|[^ \t\n|&;()<>'"`$\\]+""", re.S)
_IN_DOUBLE_QUOTES = re.compile(rf'{_QUOTED}|[^"`$\\]+', re.S)
_IN_BRACES = re.compile(rf"""{_QUOTED}|'[^'}}]*'|'|[^}}'"`$\\]+""", re.S)
_OPENING = re.compile(r'"|\$\{|[$<>]\(')
_DESCRIPTOR = re.compile(r"\b\d(?=[<>])|(?:(?<=[<>]&)|(?<=/fd/))\d\b")

_CLOSERS = {"(": ")", "{": "}", "if": "fi", "while": "done", "until": "done", "for": "done"}
_BETWEEN_PIPELINES = {";", "&", "&&", "||", "\n", "!", "then", "elif", "else", "do"}
_AFTER_A_COMMAND = {"|", "||", "&&", "&", ";", ";;", ")", "\n", ""}


class _NotUnderstood(Exception):
    """A syntax error, which the shell will report, or a here-document."""


def with_checked_pipelines(command: str) -> str:
    """Pipelines within quotes or `$(…)` stay as they are, since they are parts of an argument."""
    try:
        checked = _Rewriter(command).commands_until({""})
    except (_NotUnderstood, RecursionError):
        return command
    return command if checked == command else _FUNCTIONS + checked


class _Rewriter:
    """Goes once through the shell's grammar. Each method returns the text that it has passed, with
    the pipelines wrapped."""

    def __init__(self, text: str, start: int = 0) -> None:
        self._text, self._end = text, start
        self._token = self._blanks = ""  # the next token, which is "" at the end, and what leads it
        self._take()

    def commands_until(self, closers: Container[str]) -> str:
        passed = ""
        while self._token not in closers:
            passed += self._take() if self._token in _BETWEEN_PIPELINES else self._pipeline()
        return passed

    def _pipeline(self) -> str:
        stages, names = [], []
        while True:
            start = self._end - len(self._token)
            stages.append(self._command())
            names.append(self._text[start : self._end - len(self._blanks + self._token)])
            if self._token != "|":
                break
            self._take()
            self._newlines()
        return stages[0] if len(stages) == 1 else self._wrapped(stages, names)

    def _command(self) -> str:
        if self._token in _AFTER_A_COMMAND:
            raise _NotUnderstood
        if self._token == "case":
            passed = self._case()
        elif closer := _CLOSERS.get(self._token):
            passed = self._take() + self.commands_until({closer}) + self._take()
        else:
            passed = self._take()
            if self._token == "(":  # `name()` defines a function, whose body follows.
                return passed + self._take() + self._take() + self._newlines() + self._command()
            while self._token not in _AFTER_A_COMMAND:
                passed += self._take()
        # After a compound command come its redirections, or at once a word such as `fi`.
        while self._token.lstrip("0123456789&").startswith(("<", ">")):
            is_bare = self._token.endswith(("<", ">", "&", "|"))
            passed += self._take() + (self._take() if is_bare else "")
        return passed

    def _case(self) -> str:
        passed = self._take() + self._take() + self._newlines() + self._take() + self._newlines()
        while self._token != "esac":
            while self._token not in (")", ""):  # In the patterns, `|` means "or".
                passed += self._take()
            passed += self._take() + self.commands_until({";;", "esac"})
            if self._token == ";;":
                passed += self._take() + self._newlines()
        return passed + self._take()

    def _wrapped(self, stages: list[str], names: list[str]) -> str:
        """The statuses of failed stages go to one spare descriptor, and the output to another."""
        used = _DESCRIPTOR.findall(self._text)
        if len(spare := [number for number in "3456789" if number not in used]) < 2:
            raise _NotUnderstood
        statuses, output = spare[-2:]
        runs = [f"( set $_featkit_e; {stage} ) {statuses}>&- {output}>&-" for stage in stages]
        wrappers: list[str] = []
        for run, name in zip(runs[:-1], names, strict=False):
            check = f"_featkit_check $? {statuses} {shlex.quote(name[:_LONGEST_NAME])};"
            drain = "_featkit_drain;" if wrappers else ""
            wrappers.append(f"{{ {run}; {check} {drain} }}")
        wrappers.append(f"{{ {runs[-1]}; _featkit_last $?; }} >&{output}")
        failed = f"$( set +e; {{ {' | '.join(wrappers)}; }} {statuses}>&1 )"
        return (
            f" {{ _featkit_start; {{ _featkit_failed={failed}; }} {output}>&1; "
            '_featkit_end $? "$_featkit_failed"; }'
        )

    def _newlines(self) -> str:
        passed = ""
        while self._token == "\n":
            passed += self._take()
        return passed

    def _take(self) -> str:
        passed, blanks = self._blanks + self._token, _BLANKS.match(self._text, self._end)
        assert blanks
        start = blanks.end()
        operator = _OPERATOR.match(self._text, start)
        self._end = operator.end() if operator else self._end_of_pieces(start, _IN_WORD)
        self._blanks, self._token = blanks[0], self._text[start : self._end]
        if self._token in ("<<", "|&") or not (operator or self._token):
            raise _NotUnderstood
        return passed

    def _end_of_pieces(self, position: int, pieces: re.Pattern[str]) -> int:
        while True:
            opening = _OPENING.match(self._text, position)
            if opening and (opening[0][0] == "$" or pieces is not _IN_DOUBLE_QUOTES):
                position = self._end_of_nested(opening)
            elif piece := pieces.match(self._text, position):
                position = piece.end()
            else:
                return position

    def _end_of_nested(self, opening: re.Match[str]) -> int:
        if self._text.startswith("$((", opening.start()):
            return self._end_of_arithmetic(opening.end())
        if opening[0].endswith("("):
            inner = _Rewriter(self._text, opening.end())
            inner.commands_until({")"})
            return inner._end
        pieces, closer = (_IN_DOUBLE_QUOTES, '"') if opening[0] == '"' else (_IN_BRACES, "}")
        end = self._end_of_pieces(opening.end(), pieces)
        if not self._text.startswith(closer, end):
            raise _NotUnderstood
        return end + 1

    def _end_of_arithmetic(self, start: int) -> int:
        depth = 1
        for position in range(start, len(self._text)):
            depth += {"(": 1, ")": -1}.get(self._text[position], 0)
            if not depth:
                return position + 1
        raise _NotUnderstood
