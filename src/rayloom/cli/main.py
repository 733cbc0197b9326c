"""The entry point: every failure that a user can fix becomes one line and exit status 2."""

import gc
import logging
import re
import sys
from typing import NoReturn

import click

from rayloom.cli.commands import commands
from rayloom.errors import RayloomError
from rayloom.launch import processes
from rayloom.progress import log

MISTAKE, INTERRUPTED = 2, 130


def _say(message: str) -> None:
    """On one line, and with no control codes, whatever a file's name holds."""
    click.echo("rayloom: " + "".join(c if c.isprintable() else repr(c)[1:-1] for c in message), err=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if processes().rank == 0:
            _say(record.getMessage())


def run(arguments: list[str]) -> int:
    log.addHandler(notes := _Notes())
    log.setLevel(logging.INFO)
    try:
        commands.main(arguments or ["--help"], prog_name="rayloom", standalone_mode=False)
    except click.UsageError as error:
        _say(f"{error.format_message()} See {error.ctx.command_path if error.ctx else 'rayloom'} --help.")
    except RayloomError as error:
        _say(str(error))
    except click.Abort:
        return INTERRUPTED
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("allocate memory|out of memory", str(error)):
            raise  # PyTorch's failed allocations have no type in common
        _say("there is not enough memory; use smaller pictures (--downscale) or smaller settings")
    else:
        return 0
    finally:
        log.removeHandler(notes)
    return MISTAKE


def main() -> NoReturn:
    status = run(sys.argv[1:])
    gc.freeze()  # Python's exit would search all of PyTorch's objects for cycles
    sys.exit(status)
