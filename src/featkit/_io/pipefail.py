"""Make a shell command fail when any program of a pipeline does, in plain POSIX sh.

In `flac -dc cut.flac | sox - -t wav - |`, flac fails on a truncated file, but sox writes a valid,
shorter WAV. The shell reports only the last program's status, so the loss would go unseen.

`set -o pipefail` is not enough. Debian's /bin/sh lacks it. And it cannot tell a failure from a
program that stopped because the next one had read all that it wanted: in
`ffmpeg -v quiet … | sox … trim 0 5`, ffmpeg exits with 1 and says nothing. Good audio would be
refused.

So each program, or stage, is put in a wrapper that holds its pipes open after it has ended:

- After a stage has ended, its wrapper reads once more from its input, and only then closes that.
  The pipe therefore breaks only if the stage has left some input unread.
- After a stage has failed, its wrapper writes a newline to its output. If that write fails, the
  pipe was broken, and the stage is forgiven. Otherwise the failure counts.

To wrap the stages one has to find them, and that is why most of this file is a small parser of the
shell's grammar. A `|` may be quoted, or mean "or" in a `case`, and a pipeline may stand within
`( … )` or a loop. A command that the parser does not understand runs as it is written.
"""

import re
import shlex
from collections.abc import Container
from typing import NamedTuple


def with_checked_pipelines(command: str, report_prefix: str) -> str:
    """Rewrite a command so that it exits with the status of the first stage that fails.

    That stage is also named on standard error, in a line that starts with `report_prefix`.
    Pipelines within quotes or `$(…)` stay as they are, since they are parts of an argument.
    """
    try:
        rewritten = _PipelineRewriter(command).commands_until({_END})
    except (_NotUnderstood, RecursionError):
        return command
    if rewritten == command:
        return command
    return _SHELL_FUNCTIONS.replace("REPORT_PREFIX", report_prefix) + rewritten


# The shell code that is added

# All on one line, so that the shell's messages keep their line numbers.
_SHELL_FUNCTIONS = (
    # Before a pipeline. A `set -e` must apply to the stages, but not end their wrappers, so it is
    # noted here. A closed standard output is opened, since it could not be copied otherwise.
    "_featkit_start() { "
    "_featkit_e=+e; case $- in *e*) _featkit_e=-e; esac; "
    "{ true 9>&1; } 2>/dev/null || exec >/dev/null; "
    "}; "
    # After any stage but the first: read once more.
    "_featkit_drain() { "
    "PATH=$PATH:/usr/bin:/bin; "
    "exec dd bs=65536 count=1 >/dev/null 2>&1; "
    "}; "
    # After any stage but the last: report a failure, unless the output is broken.
    # $1 is the stage's status, $2 the descriptor that collects statuses, and $3 the stage's text.
    "_featkit_check() { "
    "trap '' PIPE; "
    "if [ $1 != 0 ] && echo 2>/dev/null; then "
    "echo $1 >&$2; "
    """printf 'REPORT_PREFIX`%s` exited with status %s\\n' "$3" $1 >&2; """
    "fi; "
    "}; "
    # After the last stage, whose status is $1.
    "_featkit_last() { [ $1 = 0 ] || exit $1; _featkit_drain; }; "
    # After a pipeline. $1 is the last stage's status, which a `||` may handle as usual. $2 has the
    # statuses of earlier stages that failed, and the first of those ends the shell.
    '_featkit_end() { [ $1 = 0 ] && [ "$2" ] && exit ${2%%[!0-9]*}; return $1; }; '
)
_REPORTED_CHARACTERS = 80  # of a stage's text
_USED_DESCRIPTOR = re.compile(r"\b\d(?=[<>])|(?:(?<=[<>]&)|(?<=/fd/))\d\b")  # 8<, >&8, /dev/fd/8


class _Stage(NamedTuple):
    code: str  # with any pipelines within it already wrapped
    original: str


class _NotUnderstood(Exception):
    """A syntax error, which the shell will report, or a rarity such as a here-document."""


def _wrap_pipeline(stages: list[_Stage], whole_command: str) -> str:
    """The code that replaces one pipeline. In outline, `a | b | c` becomes:

    failed=$( { { (a); check; } | { (b); check; drain; } | { (c); last; } >&OUTPUT; } STATUSES>&1 )

    The `$(…)` collects the statuses of failed stages through one spare descriptor, while the
    pipeline's real output goes around it through another.
    """
    used = _USED_DESCRIPTOR.findall(whole_command)
    spare = [descriptor for descriptor in "3456789" if descriptor not in used]
    if len(spare) < 2:
        raise _NotUnderstood
    statuses, output = spare[-2:]

    wrappers = []
    for position, stage in enumerate(stages):
        run = f"( set $_featkit_e; {stage.code} ) {statuses}>&- {output}>&-"
        if position == len(stages) - 1:
            wrappers.append(f"{{ {run}; _featkit_last $?; }} >&{output}")
        else:
            text = shlex.quote(stage.original[:_REPORTED_CHARACTERS])
            drain = "_featkit_drain;" if position > 0 else ""
            wrappers.append(f"{{ {run}; _featkit_check $? {statuses} {text}; {drain} }}")

    failed_statuses = f"$( set +e; {{ {' | '.join(wrappers)}; }} {statuses}>&1 )"
    return (
        f" {{ _featkit_start; {{ _featkit_failed={failed_statuses}; }} {output}>&1; "
        '_featkit_end $? "$_featkit_failed"; }'
    )


# The shell's grammar

_END = ""  # the token at the end of the text
_CLOSING_WORDS = {"(": ")", "{": "}", "if": "fi", "while": "done", "until": "done", "for": "done"}
_BETWEEN_PIPELINES = {";", "&", "&&", "||", "\n", "!", "then", "elif", "else", "do"}
_AFTER_A_COMMAND = {"|", "||", "&&", "&", ";", ";;", ")", "\n", _END}
_BLANKS_AND_COMMENT = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_OPERATOR = re.compile(r"\|[|&]?|&&|&(?!>)|;;|<<|[;()\n]|\Z")


class _PipelineRewriter:
    """A recursive-descent parser that copies a command, and wraps each pipeline on the way.

    Each method consumes one construct and returns its new text, blanks and comments included.
    """

    def __init__(self, text: str, start: int = 0) -> None:
        self._text = text
        self._token = _END  # the next token, which has not been consumed yet
        self._blanks = ""  # what stands before that token
        self.token_end = start
        self._take()

    def commands_until(self, closing_tokens: Container[str]) -> str:
        """A list of pipelines, up to one of these tokens, which is not consumed."""
        code = ""
        while self._token not in closing_tokens:
            code += self._take() if self._token in _BETWEEN_PIPELINES else self._pipeline()
        return code

    def _pipeline(self) -> str:
        stages = [self._stage()]
        while self._token == "|":
            self._take()
            self._newlines()
            stages.append(self._stage())
        return stages[0].code if len(stages) == 1 else _wrap_pipeline(stages, self._text)

    def _stage(self) -> _Stage:
        start = self.token_end - len(self._token)
        code = self._command()
        stop = self.token_end - len(self._token) - len(self._blanks)
        return _Stage(code, self._text[start:stop])

    def _command(self) -> str:
        if self._token in _AFTER_A_COMMAND:
            raise _NotUnderstood
        if self._token == "case":
            return self._case() + self._redirections()
        if closing_word := _CLOSING_WORDS.get(self._token):
            compound = self._take() + self.commands_until({closing_word}) + self._take()
            return compound + self._redirections()
        code = self._take()
        if self._token == "(":  # `name()` defines a function, whose body follows.
            parentheses = self._take() + self._take()
            return code + parentheses + self._newlines() + self._command()
        while self._token not in _AFTER_A_COMMAND:
            code += self._take()
        return code

    def _redirections(self) -> str:
        """Parse the redirections after a compound command. A `fi` may follow them with no `;`."""
        code = ""
        while self._token.lstrip("0123456789&").startswith(("<", ">")):
            has_separate_target = self._token.endswith(("<", ">", "&", "|"))  # `> x`, not `>x`
            code += self._take()
            if has_separate_target:
                code += self._take()
        return code

    def _case(self) -> str:
        """`case WORD in PATTERN|PATTERN) COMMANDS;; … esac`"""
        case_and_word = self._take() + self._take()
        code = case_and_word + self._newlines() + self._take() + self._newlines()
        while self._token != "esac":
            while self._token not in (")", _END):  # Among the patterns, `|` means "or".
                code += self._take()
            code += self._take() + self.commands_until({";;", "esac"})
            if self._token == ";;":
                code += self._take() + self._newlines()
        return code + self._take()

    def _newlines(self) -> str:
        code = ""
        while self._token == "\n":
            code += self._take()
        return code

    def _take(self) -> str:
        """Consume a token, return it with the blanks before it, and find the next."""
        taken = self._blanks + self._token
        blanks = _BLANKS_AND_COMMENT.match(self._text, self.token_end)
        assert blanks  # The pattern matches the empty string too.
        start = blanks.end()
        operator = _OPERATOR.match(self._text, start)
        self.token_end = operator.end() if operator else _skip_pieces(self._text, start, _IN_WORD)
        self._blanks = blanks[0]
        self._token = self._text[start : self.token_end]
        is_stuck = not (operator or self._token)  # at a quote that is never closed
        if is_stuck or self._token in ("<<", "|&"):
            raise _NotUnderstood
        return taken


# Where a word ends

# A word is a row of pieces. These patterns match one piece that has nothing nested in it, in each
# of three contexts. A redirection counts as a word, or as part of one.
_ANYWHERE = r"\\.|`(?:\\.|[^`\\])*`|\$(?![({])"  # an escape, backquotes, or a plain $
_REDIRECTION = r">\||[<>]&|&?>|<(?!<)"
_IN_WORD = re.compile(rf"""{_ANYWHERE}|'[^']*'|{_REDIRECTION}|[^ \t\n|&;()<>'"`$\\]+""", re.S)
_IN_DOUBLE_QUOTES = re.compile(rf'{_ANYWHERE}|[^"`$\\]+', re.S)
_IN_BRACES = re.compile(rf"""{_ANYWHERE}|'[^'}}]*'|'|[^}}'"`$\\]+""", re.S)
# These open a piece that may have others nested in it:  "  ${  $(  <(  >(
_OPENING = re.compile(r'"|\$\{|[$<>]\(')


def _skip_pieces(text: str, position: int, plain_piece: re.Pattern[str]) -> int:
    """The position after as many pieces as there are."""
    while True:
        opening = _OPENING.match(text, position)
        # Within double quotes only `$` opens anything.
        if opening and (opening[0].startswith("$") or plain_piece is not _IN_DOUBLE_QUOTES):
            position = _skip_nested(text, opening)
        elif piece := plain_piece.match(text, position):
            position = piece.end()
        else:
            return position


def _skip_nested(text: str, opening: re.Match[str]) -> int:
    """The position after the quote or the bracket that closes `opening`."""
    if text.startswith("$((", opening.start()):
        return _skip_arithmetic(text, opening.end())
    if opening[0].endswith("("):
        inner = _PipelineRewriter(text, opening.end())
        inner.commands_until({")"})
        return inner.token_end
    plain_piece, closing = (_IN_DOUBLE_QUOTES, '"') if opening[0] == '"' else (_IN_BRACES, "}")
    position = _skip_pieces(text, opening.end(), plain_piece)
    if not text.startswith(closing, position):
        raise _NotUnderstood
    return position + 1


def _skip_arithmetic(text: str, start: int) -> int:
    """The position after `$((…))`, where `start` is after its `$(`."""
    depth = 1
    for position in range(start, len(text)):
        if text[position] == "(":
            depth += 1
        elif text[position] == ")":
            depth -= 1
        if not depth:
            return position + 1
    raise _NotUnderstood
