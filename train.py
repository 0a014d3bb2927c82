"""`python train.py ...` is `simclr train ...`."""

import sys

from simclr.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
