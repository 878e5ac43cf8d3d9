"""The entry point. It imports little, so that a stop is clean from the first moment."""

import signal
import sys


def main() -> None:
    if sys.argv[1:2] in (["serve"], ["frontend"], ["worker"]) and "--dyn-detach" not in sys.argv:
        for number in (signal.SIGINT, signal.SIGTERM):  # until the launcher takes them over
            signal.signal(number, lambda *_: sys.exit(0))
    from dyn_cli.cli.main import run

    run()


if __name__ == "__main__":
    main()
