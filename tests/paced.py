"""The trainer, with a test's hand on its steps: the files named here act from the working folder.

slow        while it exists, each step takes a quarter of a second
crash-once  rank 1 removes it and dies at step 8
"""

import os
import sys
import time

from simclr.cli import main
from simclr.training.step import Learner

plain_step = Learner.step


def step(learner, views, done, lr):
    if os.path.exists("slow"):
        time.sleep(0.25)
    if done == 8 and learner.backend.rank == 1 and os.path.exists("crash-once"):
        os.remove("crash-once")
        os._exit(1)
    return plain_step(learner, views, done, lr)


if __name__ == "__main__":
    Learner.step = step
    sys.exit(main(sys.argv[sys.argv.index("train") :]))
