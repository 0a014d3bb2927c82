"""The commands, and the one place where errors become messages and exit codes."""

import argparse
import sys
from collections.abc import Sequence

from simclr.distributed import signals
from simclr.errors import Interrupted, ReportedElsewhere, RunError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="simclr", description="SimCLR for Vision Transformers.")
    parser.add_argument("command", choices=["train"], help="train: pretrain a backbone")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see `simclr COMMAND --help`")
    try:
        with signals.listening():
            _train(parser.parse_args(argv).arguments)
    except (Interrupted, ReportedElsewhere) as error:
        return error.exit_code
    except RunError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        return error.exit_code
    return 0


def _train(argv: Sequence[str]) -> None:
    # Imported only now, since a signal that comes before we listen kills the process.
    from simclr.config import as_yaml, unflatten
    from simclr.overrides import compose_request, compose_sweep, recipe_names
    from simclr.training.start import start

    parser = argparse.ArgumentParser(
        prog="simclr train",
        description="Pretrain a backbone with SimCLR. The same command continues its run.",
        add_help=False,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the settings and exit")
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="run a job for each value in key=a,b,c"
    )
    options = parser.parse_intermixed_args(argv)
    overrides = options.overrides
    requests = compose_sweep(overrides) if options.multirun else [compose_request(overrides)]
    if options.help:
        print(parser.format_help())
        print(f"recipes: {', '.join(recipe_names())}\n\nsettings (type them as optim.lr=0.001):\n")
    if options.help or options.cfg:
        print("---\n".join(as_yaml(unflatten(request.settings)) for request in requests), end="")
        return
    for request in requests:
        start(request)
