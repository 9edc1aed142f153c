"""Fuzzes one of nearkin's own parsers with atheris, which the `fuzz` extra installs.

    python tests/fuzz/run.py tables|where|cursors|backups [libFuzzer's options]

It runs for ten minutes, or for -max_total_time=SECONDS.

A parser may refuse its input with a `NearkinError`. Anything else is a fault, and libFuzzer saves
the input that caused it; pass that file in place of the options to repeat it.
"""

import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris


def main():
    name, *options = sys.argv[1:] or [""]
    with atheris.instrument_imports(
        include=["nearkin", "nearkin_server"], enable_loader_override=False
    ):
        import targets

        from nearkin.errors import NearkinError

        if name not in targets.TARGETS:
            sys.exit(__doc__)
        folder = tempfile.TemporaryDirectory()
        parse, seeds = targets.TARGETS[name](Path(folder.name))

    def run(data):
        with suppress(NearkinError):
            parse(data)

    if all(option.startswith("-") for option in options):
        (corpus := Path(folder.name, "corpus")).mkdir()
        for number, seed in enumerate(seeds):
            (corpus / str(number)).write_bytes(seed)
        options = ["-max_total_time=600", "-timeout=60", *options, str(corpus)]
    warnings.simplefilter("error", RuntimeWarning)
    warnings.simplefilter("ignore", SyntaxWarning)
    atheris.Setup([sys.argv[0], *options], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
