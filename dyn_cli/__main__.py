"""The entry point of `dyn`. It imports little, so that its signal handlers are installed early."""

import io
import signal
import sys


def main() -> None:
    if sys.argv[1:2] in (["serve"], ["frontend"], ["worker"]) and "--dyn-detach" not in sys.argv:
        # A server that is stopped while it still imports must exit cleanly too. The launcher
        # replaces these handlers with its own.
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, lambda *_: sys.exit(0))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Model names and responses can hold any character, which an ASCII locale cannot print.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    from dyn_cli.cli.main import run

    run()


if __name__ == "__main__":
    main()
