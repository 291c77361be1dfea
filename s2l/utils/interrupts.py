"""Reports an interrupt in a notebook without a traceback."""

import sys
from typing import Any

from s2l.utils.errors import RunInterruptedError


def install_interrupt_handler() -> None:
    """Make IPython report an interrupt in one plain line. The cell still fails, so later cells do not run."""

    def print_interrupt(_shell: Any, _type: type, error: BaseException, *_: Any, **__: Any) -> None:
        print(str(error) or "Stopped. Run this cell again to continue.")

    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        shell.set_custom_exc((KeyboardInterrupt, RunInterruptedError), print_interrupt)
