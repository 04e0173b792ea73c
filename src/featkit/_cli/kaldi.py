"""`featkit kaldi`, whose subcommands are Kaldi's programs, and its `--link`."""

from typing import TYPE_CHECKING, Any

import click

from featkit._cli import common_flags as common
from featkit._cli import report
from featkit._cli.flags import Flag, KaldiCommand, complete_file, config_of_flags, flags_of_fields
from featkit._cli.running import given_flags, print_summary, run_job
from featkit._commands.kaldi.registry import PROGRAM_NAMES, load_program
from featkit._errors import UsageError
from featkit._jit.startup import import_numpy
from featkit._options.declare import closest_name

if TYPE_CHECKING:
    from featkit._commands.kaldi.program import KaldiProgram

# Kaldi has many other programs with much the same names, so only a very close one is suggested.
_LEAST_SIMILARITY = 0.9


class _ProgramGroup(click.Group):
    """Makes the command for a program only when that program is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(PROGRAM_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in PROGRAM_NAMES:
            import_numpy()
            return _command_of(load_program(cmd_name))
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        closest = closest_name(cmd_name, PROGRAM_NAMES, _LEAST_SIMILARITY)
        hint = f" Did you mean {closest}?" if closest else ""
        raise click.UsageError(f"featkit has no program {cmd_name}.{hint}", ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List only the names, since each program would have to be imported to say more."""
        with formatter.section("Programs"):
            for name in self.list_commands(ctx):
                formatter.write_text(name)


def _link(ctx: click.Context, _: click.Parameter, folder: str | None) -> None:
    if folder is not None and not ctx.resilient_parsing:
        from featkit._commands.kaldi.links import link_programs

        link_programs(folder)
        message = f"{len(PROGRAM_NAMES)} programs are in {folder}; put it on PATH"
        report.say("kaldi", "green", message)
        ctx.exit()


@click.group("kaldi", cls=_ProgramGroup, subcommand_metavar="PROGRAM [ARGUMENTS]...")
@click.option(
    "--link",
    metavar="DIR",
    callback=_link,
    expose_value=False,
    help="Put a script with each program's name in this folder, for PATH.",
)
def kaldi_command() -> None:
    """Run one of Kaldi's programs, with no Kaldi installed.

    Each has Kaldi's command line and defaults, and a --help. Where Kaldi's would lose an utterance
    and go on, these fail, unless an input has ,p as in scp,p:wav.scp.

    \b
    Examples:
      featkit kaldi add-deltas scp:feats.scp ark:deltas.ark
      featkit kaldi --link bin && PATH=$PWD/bin:$PATH feat-to-dim scp:feats.scp -
    """


def _command_of(program: "KaldiProgram") -> click.Command:
    def run(arguments: tuple[str, ...], **flags: Any) -> None:
        try:
            program.check_argument_count(arguments)
        except UsageError as error:
            raise click.UsageError(error.message, click.get_current_context()) from None
        # A recipe runs one of these on each core, so each uses one thread unless it is told more.
        keywords = {"arguments": arguments, "jobs": 1} | given_flags(flags)
        summary = run_job(program.name, program.run, keywords)
        print_summary(program.name, summary, filtered_as="left out")

    return KaldiCommand(
        program.name,
        callback=run,
        help=program.help,
        usage=program.usage,
        make_params=lambda: _params_of(program),
    )


def _params_of(program: "KaldiProgram") -> list[click.Parameter]:
    if program.reads_configs:
        help = "Read options from a Kaldi config."
        config = Flag("--config", heading="Running", metavar="FILE", multiple=True, help=help)
    else:
        config = config_of_flags()
    return [
        click.Argument(["arguments"], nargs=-1, shell_complete=complete_file),
        *flags_of_fields(program.fields, heading="Options", defaults=program.defaults),
        *common.bad_utterances(),
        common.no_sync(),
        common.allow_commands(),
        common.jobs(default="1"),
        config,
        *common.ignored_kaldi_flags(),
    ]
