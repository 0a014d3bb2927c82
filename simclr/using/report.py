"""`simclr report`: the page that a run writes at its end, at any time."""

import functools
from pathlib import Path

from simclr.config import EmbedConfig, unflatten
from simclr.overrides import is_url
from simclr.training.report import write_report
from simclr.using.setup import Setup, command


@command
def report(setup: Setup) -> None:
    config, weights = unflatten(setup.request.settings, EmbedConfig), setup.weights
    source = setup.open_images(config.data)["train"]
    folder = weights.run and weights.run["folder"]
    out = Path(config.out or Path(folder if folder and not is_url(folder) else "", "report.html"))
    extractor_of = functools.partial(setup.extractor, config=config.train, data=config.data)
    write_report(weights, source, extractor_of, out, setup.backend.host)
    setup.log.info(f"Wrote {out}")
