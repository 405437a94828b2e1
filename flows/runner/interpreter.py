"""Starting one of our modules as a program."""

import sys


def module_command(module: str, *flags: str) -> list[str]:
    """Like `python -P -m`, which Python 3.10 lacks: a file in the working directory cannot replace a library."""
    source = (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"import runpy; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    )
    return [sys.executable, *flags, "-c", source]
