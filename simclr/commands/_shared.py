"""What commands share: clear errors for a full memory or disk, and opening `weights=`."""

import errno
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from simclr.config.compose import Request, refuse_stored_code
from simclr.config.schema import DataConfig, InferenceConfig, ModelConfig
from simclr.config.settings import Schema, flatten, unflatten
from simclr.data.bands import Survey
from simclr.data.images.picture import Bands
from simclr.data.sources.base import Source
from simclr.data.sources.index import build_index, describe_index, open_index
from simclr.distributed.backends.base import Backend
from simclr.errors import RunError, SettingsError, is_out_of_memory
from simclr.evaluation.features import Extractor, scoring_batch
from simclr.model.spec import ModelSpec
from simclr.reporting.log import Log
from simclr.reporting.tables import SkippedFile
from simclr.runs.weights import Weights, share_weights

Result = TypeVar("Result")
IF_FULL = "Free some space, or name a place on another disk"


class Setup:
    def __init__(self, request: Request, backend: Backend, log: Log, stack: ExitStack) -> None:
        self.request = request
        self.backend = backend
        self.log = log
        self.stack = stack
        settings = request.settings
        if (listed := settings["weights"]) is None:
            raise SettingsError("Say which weights to use, with weights=RUN_FOLDER.")
        torch.set_num_threads(backend.threads())
        model = ModelConfig(name=settings["model.name"]) if settings["model.name"] else None
        # Only `simclr compare` takes several.
        self.all_weights = [
            share_weights("weights", location, model, backend.host).at_size(
                settings["model.image_size"]
            )
            for location in ([listed] if isinstance(listed, str) else dict.fromkeys(listed))
        ]
        self.weights = self.all_weights[0]
        for weights in self.all_weights:
            log.row("weights", f"{weights.source}: {weights.spec.summary()}")

    def settings(self, schema: type[Schema]) -> Schema:
        """Return the settings. Untyped keys that find and read images take the first run's."""
        typed = self.request.typed
        keys = ["data.value_range", "data.max_pixels"]
        if "data.root" not in typed:
            keys += ["data.root", "data.val_root", "data.builtin", "data.folders"]
            keys += ["data.path_column", "data.label_column", "data.split_column"]
        inherited = {}
        if run := next((each.config for each in self.all_weights if each.config), None):
            inherited = {key: flatten(run)[key] for key in keys if key not in typed}
        settings = self.request.settings | inherited
        refuse_stored_code(settings, typed)
        return unflatten(settings, schema)

    def open_images(self, data: DataConfig, every_split: bool = False) -> dict[str, Source]:
        """This also settles which bands of the images each of the weights sees."""
        host = self.backend.host
        found = host.from_first_rank(lambda: build_index(data, host.working_alone, every_split))
        for line in describe_index(found, data):
            self.log.row("images", line)
        sources = open_index(found, data)
        survey = Survey(sources["train"], host.working_alone)
        said: list[str] = []
        for weights in self.all_weights:
            bands, lines = host.from_first_rank(functools.partial(self._bands, weights, survey))
            weights.spec = weights.spec.reading(Bands(*bands) if bands else None)
            if lines != said:
                said = lines
                for line in lines:
                    self.log.info(f"{line} ({weights.source})" if self.all_weights[1:] else line)
        return sources

    def _bands(self, weights: Weights, survey: Survey) -> tuple[list[Any] | None, list[str]]:
        """Choose what these weights see of the images, as plain data for the other ranks."""
        typed = self.request.overrides
        given = weights.spec.model_input
        wanted = typed.get("data.bands")
        if given.bands and self.all_weights[1:] and wanted != "all":
            # Among several weights, typed bands are for those that take so many.
            wanted = wanted if len(wanted or ()) == given.channels else None
        bands = None
        # A run of 8-bit pixels keeps them on its own images, and so does any from before bands.
        run = weights.run["settings"] if weights.run else None
        keeps_pixels = run is not None and ("data.root" not in typed or "data.bands" not in run)
        if given.bands or wanted or not keeps_pixels or survey.needs_a_choice:
            own = given.bands.value_range if given.bands else None
            value_range = typed.get("data.value_range") or own or survey.images.config.value_range
            bands = survey.bands_for(given, wanted, value_range)
        return list(bands) if bands else None, survey.describe(bands)

    def list_unreadable(self, extractor: Extractor, out: Path) -> None:
        """Rank 0 lists them beside a command's result."""
        skipped = out.with_suffix(".skipped.tsv")
        if self.backend.rank == 0:
            skipped.unlink(missing_ok=True)
            if SkippedFile(skipped).add(extractor.failures.items()):
                count = len(extractor.failures)
                self.log.warning(f"Left out {count:,} unreadable images: see {skipped}.")

    def extractor(
        self, model: nn.Module, spec: ModelSpec, config: InferenceConfig, data: DataConfig
    ) -> Extractor:
        backend = self.backend
        precision = backend.resolve_precision(config.precision)
        batch = scoring_batch(model, spec.model_input, config.micro_batch_size, backend)
        workers = backend.workers(data.workers)
        extractor = Extractor(model, spec.model_input, precision, batch, workers, backend, self.log)
        extractor.allows_non_finite = False
        return extractor.with_model(model)


def command(work: Callable[[Setup], Result]) -> Callable[[Backend, dict[str, Any]], Result]:
    """Make `work` a function that `launch` can run on each rank."""

    @functools.wraps(work)
    def on_rank(backend: Backend, argument: dict[str, Any]) -> Result:
        log = Log(backend.rank, backend.world_size)
        with guarding(log, backend) as stack:
            return work(Setup(Request(**argument), backend, log, stack))

    return on_rank


def without_weights(
    work: Callable[[Request, Backend, Log], None],
) -> Callable[[Backend, dict[str, Any]], None]:
    """The same for a command that only reads images."""

    @functools.wraps(work)
    def on_rank(backend: Backend, argument: dict[str, Any]) -> None:
        log = Log()
        with guarding(log, backend):
            work(Request(**argument), backend, log)

    return on_rank


@contextmanager
def guarding(log: Log, backend: Backend, if_full: str = IF_FULL) -> Iterator[ExitStack]:
    for warning in backend.warnings if log.is_first else []:
        log.warning(warning)
    with log.catching_warnings(), _explaining_exhaustion(if_full), ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        yield stack


@contextmanager
def _explaining_exhaustion(if_full: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RunError(
                "Out of memory. Set train.micro_batch_size below the micro-batch shown above: that "
                "changes the speed, not the result. With BatchNorm in the backbone, lower "
                f"train.batch_size instead. ({str(error).partition('. Of the')[0][:200]})"
            ) from None
        if type(error).__name__ in ("BackendCompilerFailed", "InductorError", "TritonMissing"):
            reason = str(error).strip().partition("\n")[0]
            raise RunError(f"torch.compile failed: {reason}. Set train.compile=false.") from error
        cause: BaseException | None = error
        while cause is not None:  # torch.save hides a failed write behind an error of its own.
            if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
                raise RunError(
                    f"The disk is full ({cause.strerror}). What was written earlier is whole. "
                    f"{if_full}, and run the command again."
                ) from None
            if isinstance(cause, OSError) and cause.errno == errno.EFBIG:
                raise RunError(
                    f"A file has reached the size limit ({cause.strerror}). Raise `ulimit -f`, or "
                    "write to a file system that takes larger files, and run the command again."
                ) from None
            cause = cause.__context__
        if isinstance(error, OSError) and error.filename:
            raise RunError(
                f"Cannot use {error.filename}: {error.strerror}. Check the path and permissions."
            ) from None
        raise
