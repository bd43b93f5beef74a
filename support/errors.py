"""What a user can put right, and how a command says so."""

import importlib.util
import io
import re
import shlex
import signal
import sys
from collections.abc import Callable
from types import ModuleType

PACKAGE = __name__.removesuffix("support.errors")  # "proregen." once installed, and else nothing
OUT_OF_MEMORY = "out of memory|allocate memory|not enough memory|ALLOC_FAILED|bad_alloc"


class InputError(ValueError):
    """Something the user can put right. The message gives the cause and the remedy."""


def imported(module: str, needed_for: str) -> ModuleType:
    """A module of beyond/ or legacy/, which a copy of one script may lack."""
    try:
        return importlib.import_module(f"{PACKAGE}{module}")
    except ModuleNotFoundError as error:
        raise InputError(f"{needed_for} needs the whole project: {error}.") from None


def listed(faults: list[str]) -> str:
    """The first twenty, and a count of the others."""
    more = [f"and {len(faults) - 20:,} more"] if len(faults) > 20 else []
    return "\n".join(faults[:20] + more)


def refuse_all(faults: list[str], remedy: str = "") -> None:
    """One message for them all, so that nobody mends them one run at a time."""
    if faults:
        count = f"{len(faults):,} faults:\n" if len(faults) > 1 else ""
        raise InputError(f"{count}{listed(faults)}\n{remedy}".strip())


def as_typed(module: str, *words: object) -> str:
    """The command for a module such as gan or tools.report, in the form that this user has."""
    if PACKAGE and importlib.util.find_spec(PACKAGE + module):
        start = ["proregen", module.rpartition(".")[2]]
    else:
        start = ["python", "-m", module] if "." in module else ["python", f"{module}.py"]
    return shlex.join([*start, *map(str, words)])


def own_command(module: str, argv: list[str] | None) -> str:
    return as_typed(module, *(sys.argv[1:] if argv is None else argv))


def exit_on_error(main: Callable[[], object]) -> None:
    """Run a script's main, and end it with one line in place of a traceback."""
    if "__file__" not in sys._getframe(1).f_globals:  # pasted into a notebook, it has no command
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it tidies up, as for Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack γ, or a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:  # torch raises the second, on every device
        if isinstance(error, RuntimeError) and not re.search(OUT_OF_MEMORY, str(error)):
            raise
        sys.exit("error: memory ran out. Free some, or lower --batch1, --batch2 or --samples.")
    except KeyboardInterrupt as stop:
        sys.exit(f"Stopped. {stop}".strip())
