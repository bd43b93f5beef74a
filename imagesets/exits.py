"""How a script ends on something that its user can put right."""

import io
import sys
from collections.abc import Callable

from .base import InputError


def exit_on_error(main: Callable[[], None]) -> None:
    """Run a script's main, and end it with one line in place of a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack γ, or a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as stop:
        sys.exit(f"Stopped. {stop}".strip())
