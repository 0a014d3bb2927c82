"""The command line, and the one place where errors become messages and exit codes."""

import argparse
import atexit
import gc
import os
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from simclr.distributed.launch import signals
from simclr.distributed.launch.placement import find_placement
from simclr.errors import Crash, Interrupted, ReportedElsewhere, RunError, escaped
from simclr.version import __version__

VERSION = f"simclr-vit {__version__}"
SUMMARIES = {
    "train": "Pretrain a backbone with SimCLR. The same command continues its run.",
    "classify": "Make a classifier from a few labels, and propose which images to label next.",
    "eval": "Score a backbone by kNN, a linear probe or fine-tuning.",
    "compare": "Score runs and downloaded models side by side, with their starts and raw pixels.",
    "embed": "Write the features of every image to an .npz or .parquet file.",
    "predict": "Label images with a classifier, or with a backbone and labelled images.",
    "neighbours": "List each image's nearest others, and find near duplicates.",
    "export": "Write a backbone for timm or transformers, with a model card, and as ONNX.",
    "report": "Write a run's report.html.",
    "inspect": "Read every image, and show what training would make of them.",
    "pack": "Write images as WebDataset shards. The same command continues.",
    "check": "Prove that these devices and ranks compute the step that one CPU process does.",
}
EXAMPLES = {
    "train": [
        "data.root=unlabelled data.val_root=labelled model.init=facebook/dinov2-small",
        "data.root=tiles augment.upright=false train.minutes=10",
        "-m data.root=pictures optim.lr=1e-4,3e-4",
    ],
    "classify": [
        "weights=runs/mine",
        "weights=runs/mine data.root=unlabelled data.val_root=labelled out=mine",
        "weights=facebook/dinov2-small data.root=unlabelled",
    ],
    "eval": [
        "weights=runs/mine baseline=true",
        "weights=runs/mine protocol=linear data.root=labelled",
        "weights=runs/mine protocol=finetune label_fraction=0.1",
    ],
    "compare": [
        "weights=runs/mine,facebook/dinov2-small",
        "weights=runs/one,runs/two data.root=labelled",
        "weights=runs/mine label_fraction=0.1",
    ],
    "embed": [
        "weights=runs/mine data.root=pictures",
        "weights=runs/mine out=features.parquet",
        "weights=facebook/dinov2-small data.root=pictures patches=true",
    ],
    "predict": [
        "weights=classified data.root=new",
        "weights=runs/mine data.root=new data.val_root=labelled",
        "weights=runs/tuned/classifier data.root=new out=new.csv",
    ],
    "neighbours": [
        "weights=runs/mine",
        "weights=facebook/dinov2-small data.root=pictures count=10",
        "weights=runs/mine data.root=train data.val_root=test",
    ],
    "export": [
        "weights=runs/mine",
        "weights=runs/mine format=transformers onnx=false",
        "weights=runs/tuned/classifier out=classifier",
    ],
    "report": [
        "weights=runs/mine",
        "weights=runs/mine data.root=labelled",
        "weights=runs/mine/checkpoints/best.pt out=best.html",
    ],
    "inspect": [
        "data.root=pictures",
        "data.root=tiles 'data.bands=[4,3,2]'",
        "data.root=train.csv data.label_column=species",
    ],
    "pack": [
        "data.root=pictures out=shards",
        "data.root=photos out=shards short_side=256",
        "data.root=pictures out=shards images_per_shard=5000",
    ],
    "check": ["", "device=cuda", "device=cpu launch.nproc=2"],
}
# --help shows these keys, and those of the command's examples.
COMMON_KEYS = (
    *("device", "data.root", "out", "recipe", "run_dir", "model.image_size"),
    *("train.batch_size", "train.epochs", "train.micro_batch_size"),
)


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # A last collection of torch's many objects would take a second.
    parser = argparse.ArgumentParser(
        prog="simclr",
        description="SimCLR for Vision Transformers.",
        epilog="\n".join(f"{name:<12}{summary}" for name, summary in SUMMARIES.items()),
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
    from simclr.commands.sweep import asks_for_a_sweep, compose_sweep, sweep
    from simclr.config.commands import SCHEMAS
    from simclr.config.compose import compose_request
    from simclr.config.settings import as_yaml, unflatten

    options = parser_of(command).parse_intermixed_args(argv)
    flags = {name: getattr(options, f"config_{name}") for name in ("path", "dir", "name")}
    overrides = [f"--config-{name}={value}" for name, value in flags.items() if value]
    overrides += options.overrides
    is_sweep = options.multirun or asks_for_a_sweep(command, overrides)
    if options.help or options.help_all:
        print(_help(command, compose_request(overrides, command).settings, options.help_all))
    elif options.cfg:
        requests = (
            compose_sweep(overrides, command) if is_sweep else [compose_request(overrides, command)]
        )
        configs = [unflatten(request.settings, SCHEMAS[command]) for request in requests]
        print("---\n".join(map(as_yaml, configs)), end="")
    elif is_sweep:
        sweep(command, overrides)
    else:
        start(command, compose_request(overrides, command))


def parser_of(command: str) -> argparse.ArgumentParser:
    usage = f"simclr {command} [key=value ...] [options]"
    parser = argparse.ArgumentParser(f"simclr {command}", usage, SUMMARIES[command], add_help=False)
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-h", "--help", action="store_true", help="show the help, with common keys")
    parser.add_argument("--help-all", action="store_true", help="show the help, with every key")
    parser.add_argument("--version", action="version", version=VERSION, help="show the version")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the settings and exit")
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="run a job for each of key=a,b,c"
    )
    parser.add_argument(
        "-cd", "--config-dir", metavar="FOLDER", help="also look for recipes and experiments there"
    )
    parser.add_argument(
        "-cp", "--config-path", metavar="FOLDER", help="take your own config from there"
    )
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="name your own config")
    return parser


def _help(command: str, settings: dict[str, Any], is_long: bool) -> str:
    from simclr.config.commands import SCHEMAS
    from simclr.config.compose import options_of
    from simclr.config.settings import as_override_value, leaves
    from simclr.config.user_files import GROUPS

    in_examples = [each.partition("=")[0] for each in shlex.split(" ".join(EXAMPLES[command]))]
    keys = []
    for key, _, about in leaves(SCHEMAS[command]()):
        if is_long or key in COMMON_KEYS or key in in_examples:
            assignment = f"{key}: {as_override_value(settings[key])}"
            rule = f" ({about.rule.text})" if about.rule else ""
            keys.append(f"{assignment:<40} # {about.help}{rule}")
    parts = [
        parser_of(command).format_help().rstrip(),
        "\n  ".join(["examples:", *(f"simclr {command} {each}" for each in EXAMPLES[command])]),
        "\n  ".join(["keys:" if is_long else "common keys:", *keys]),
        *(f"{group}: {', '.join(options_of(group))}" for group in GROUPS if group in settings),
    ]
    return "\n\n".join(parts)
