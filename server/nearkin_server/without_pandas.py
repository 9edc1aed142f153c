"""Keeping pandas out of nearkin's own processes: commands, servers and their workers.

None of them uses it. But where it happens to be installed, pyarrow imports it to make its first
array, which takes longer than the rest of a command, or stalls a server's first call.
"""

import sys


class _Hiding:
    """An import hook that answers as if pandas were not installed.

    Setting `sys.modules["pandas"]` to None would do the same, but scikit-learn takes whatever it
    finds there for the module.
    """

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("No module named 'pandas'", name=name)


def hide() -> None:
    """Call this only from an entry point, and never in a process that belongs to a user."""
    sys.meta_path.insert(0, _Hiding())
