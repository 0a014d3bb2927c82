"""The command line, and the one place where errors become messages and exit codes."""

import argparse
import os
import sys
from collections.abc import Sequence

from simclr import __version__
from simclr.distributed.launch import signals
from simclr.distributed.launch.placement import find_placement
from simclr.errors import Crash, Interrupted, ReportedElsewhere, RunError, escaped

VERSION = f"simclr-vit {__version__}"
SUMMARIES = {
    "train": "Pretrain a backbone with SimCLR. The same command continues its run.",
    "eval": "Score a backbone by kNN, a linear probe or fine-tuning.",
    "compare": "Score runs and downloaded models side by side, with their starts and raw pixels.",
    "embed": "Write the features of every image to an .npz or .parquet file.",
    "predict": "Label images with a classifier, or with a backbone and labelled images.",
    "export": "Write a backbone for timm or transformers, with a model card, and as ONNX.",
    "report": "Write a run's report.html.",
    "inspect": "Read every image, and show what training would make of them.",
    "pack": "Write images as WebDataset shards. The same command continues.",
    "check": "Prove that these devices and ranks compute the step that one CPU process does.",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="simclr",
        description="SimCLR for Vision Transformers.",
        epilog="\n".join(f"{name:<9}{summary}" for name, summary in SUMMARIES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=VERSION)
    parser.add_argument("command", choices=SUMMARIES)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see `simclr COMMAND --help`")
    try:
        with signals.listening():
            options = parser.parse_args(argv)
            _run(options.command, options.arguments)
    except (Interrupted, ReportedElsewhere) as error:
        return _leave(error.exit_code)
    except RunError as error:
        lines = str(error).split("\n") if isinstance(error, Crash) else [str(error)]
        print("error:", "\n".join(map(escaped, lines)), file=sys.stderr, flush=True)
        return _leave(error.exit_code)
    return 0


def _leave(code: int) -> int:
    # Tearing down a broken process group can block, and the other ranks wait for this exit.
    if code == RunError.exit_code and find_placement(os.environ).world_size > 1:
        sys.stdout.flush()
        os._exit(code)
    return code


def _run(command: str, argv: Sequence[str]) -> None:
    # These imports come late, since a signal kills the process until its handlers are installed.
    from simclr.commands import start
    from simclr.config.compose import GROUPS, compose_request, compose_sweep, options_of
    from simclr.config.schema import SCHEMAS
    from simclr.config.settings import as_help, as_yaml, unflatten

    parser = argparse.ArgumentParser(f"simclr {command}", None, SUMMARIES[command], add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument("--version", action="version", version=VERSION)
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the settings and exit")
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="run a job for each value in key=a,b,c"
    )
    options = parser.parse_intermixed_args(argv)
    if options.multirun:
        requests = compose_sweep(options.overrides, command)
    else:
        requests = [compose_request(options.overrides, command)]
    if options.help:
        print(parser.format_help())
        for group in (group for group in GROUPS if group in requests[0].settings):
            print(f"{group}: {', '.join(options_of(group))}\n")
        print("settings (type them as data.root=FOLDER):\n")
    if options.help or options.cfg:
        configs = [unflatten(request.settings, SCHEMAS[command]) for request in requests]
        print("---\n".join(map(as_help if options.help else as_yaml, configs)), end="")
        return
    for request in requests:
        start(command, request)
