"""The example notebook and an interrupt, in a real Jupyter kernel."""

import os
import signal
import threading
from pathlib import Path

from processes import module, steps_logged, wait_until
from tiny import REPOSITORY, assert_bit_identical, overrides, saved_steps


def test_the_example_runs_and_an_interrupted_call_goes_on(train, pictures):
    nbformat, nbclient = module("nbformat"), module("nbclient")
    notebook = nbformat.read(REPOSITORY / "examples/quickstart.ipynb", 4)
    call = f"simclr.train(*{overrides(pictures, 'run', 'train.steps=300', 'data.workers=1')!r})"
    stopped = nbformat.v4.new_code_cell(
        f"import os; open('pid', 'w').write(str(os.getpid()))\n{call}"
    )
    stopped.metadata.tags = ["raises-exception"]
    notebook.cells += [stopped, nbformat.v4.new_code_cell(call)]

    def interrupt():
        wait_until(lambda: steps_logged("run") > 1, 400)
        os.kill(int(Path("pid").read_text()), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    nbclient.NotebookClient(notebook, timeout=400).execute()
    assert stopped.outputs[-1].ename == "Interrupted"
    shown = "".join(each.get("text", "") for each in notebook.cells[-1].outputs)
    assert "/300 " in shown and "█" in shown
    assert len(saved_steps("run")) == 2
    assert_bit_identical("run", train("whole", "train.steps=300"))
