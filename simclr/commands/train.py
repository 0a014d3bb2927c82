"""`simclr train`: find the run, settle its settings, build its parts and hand them to the loop."""

import functools
import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from simclr.commands._shared import guarding
from simclr.commands.report import write_report
from simclr.config.compose import Request
from simclr.config.schema import Config
from simclr.config.settings import Settings, flatten, unflatten
from simclr.data.bands import Survey
from simclr.data.sources.base import Source
from simclr.data.sources.changes import OtherImages, changes_since, with_fingerprints
from simclr.data.sources.index import Index, build_index, describe_index, open_index
from simclr.distributed.backends.base import Backend
from simclr.distributed.collectives import map_tensors
from simclr.errors import Interrupted, ReportedElsewhere, RunError
from simclr.evaluation.splits import labelled_images
from simclr.files import is_url
from simclr.model.backbone import Network
from simclr.model.spec import ModelSpec
from simclr.model.timm_folder import loading_line, whole_folder, write_timm_files
from simclr.reporting.log import Log
from simclr.reporting.tables import SkippedFile
from simclr.reporting.verdict import score_at, verdict
from simclr.runs.folder import RunFolder
from simclr.runs.object_storage import run_folder_at
from simclr.runs.recorder import FinalModel, Recorder, mend_backbone
from simclr.runs.resuming import branch_point, choose_folder, recipe_settings, resolve
from simclr.runs.weights import Weights, backbone_of, find_checkpoint, share_weights, start_of
from simclr.training import fitting, scaling, settling
from simclr.training.build import (
    Training,
    build_training,
    describe_job,
    describe_schedule,
    pretraining_task,
)
from simclr.training.compile_watch import COMPILING_SECONDS
from simclr.training.loop import BaseRecorder, Loop
from simclr.training.optimizer import check_optimizer
from simclr.training.pacing import tell_duration, with_trial_length, within_minutes
from simclr.training.step import Checkpoint


def train(backend: Backend, argument: dict[str, Any]) -> str:
    """Train, and return the run folder's path on rank 0's host."""
    log = Log(backend.rank, backend.world_size)
    with guarding(log, backend, "Free some space or lower checkpoint.keep") as stack:
        job = _Job(Request(**argument), backend, log, stack)
        if not backend.host.from_first_rank(job.has_finished):
            job.run()
        return job.path


class _Job:
    folder: RunFolder  # Only rank 0 has this attribute.
    find_start: Callable[[], Weights | None]  # It loads the run's start when that is first needed.

    def __init__(self, request: Request, backend: Backend, log: Log, stack: ExitStack) -> None:
        self.request = request
        self.backend = backend
        self.log = log
        self.stack = stack
        self.job_id = f"{backend.placement.job}/{len(request.earlier_jobs)}"
        # torchrun counts a restart only on the host where a rank failed.
        self.restarted = any(backend.host.all_gather_objects(backend.placement.restarts))
        opened = backend.host.from_first_rank(self._open)
        self.location: str = opened["location"]
        self.path: str = opened["path"]
        self.checkpoint: Checkpoint | None = opened["checkpoint"]
        self.unsettled_config = unflatten(opened["settings"], Config)
        # A job resumes its folder's run, or branches from another's checkpoint, or starts afresh.
        self.resumes: bool = opened["resumes"]
        self.is_branch = self.checkpoint is not None and not self.resumes
        self.step: int = self.checkpoint["step"] if self.checkpoint else 0
        self.initial: Weights | None = None  # A new run's start, unless its seed decides that.

    def has_finished(self) -> bool:
        """Whether nothing is left to do. On the way, this mends a finished run's backbone."""
        checkpoint = self.checkpoint
        if not (self.resumes and checkpoint and self.step == checkpoint["total_steps"]):
            return False
        config = self.unsettled_config
        try:
            has_images = bool(self._own_index)
        except OtherImages:
            raise
        except RunError as error:
            has_images = False
            self.log.warning(f"Cannot check that the images are still this run's. {error}")
        # A job that a signal stopped in its last score has left that score and the backbone undone.
        is_scored = not config.eval.every or score_at(self.folder.metrics(), self.step)
        if has_images and not (is_scored or self.folder.backbone.exists()):
            return False
        mend_backbone(self.folder, backbone_of(checkpoint["model"]), config, self.log)
        if has_images and config.log.report and not (self.folder.path / "report.html").exists():
            self.log.info("The run has finished, and only its report is missing.")
            return False
        self.log.info(
            f"{self.location} has already finished its {self.step:,} steps. Load it with:",
            f"  {loading_line(self.folder.backbone)}",
            "To train again, add resume=never.",
        )
        self._give_verdict(config, self.step)
        return True

    def run(self) -> None:
        """Quick checks come first, and nothing is written before all have passed."""
        backend = self.backend
        config, network = self._settle_settings()
        index = self.index
        sources = self.sources
        task = pretraining_task(network, config)
        self.find_start = functools.cache(functools.partial(self._find_start, config))
        training = build_training(
            task, config, sources, backend, self.checkpoint, self.is_branch, self._start_model
        )
        training.extractor.slow_log = self.log
        # Drop the checkpoint early: it is three times the size of the model.
        self.checkpoint = None
        for line in describe_job(
            self.location, config, training, describe_index(index, config.data)
        ):
            self.log.info(line)
        has_no_labels = "val" in sources and labelled_images(sources)[1] is None
        if config.data.val_root and has_no_labels and self.log.is_first:
            self.log.warning(
                f"data.val_root={config.data.val_root} has no labels, so it scores nothing. "
                "Point it at a folder for each class, or at a list with a label column."
            )
        if config.train.minutes and not self.resumes:
            config, training = within_minutes(config, training, self.request, self.log)
        self.log.info(describe_schedule(training))
        if not config.train.minutes or self.resumes:
            tell_duration(config, training, self.log)
        keeps_start = config.model.init or config.model.structured_start
        start = self.find_start() if keeps_start and not self.resumes else None
        recorder = BaseRecorder() if backend.rank else self._recorder(config, index, start)
        loop = Loop(training, recorder, self.log, is_saved=self.resumes)
        loop.run()
        if loop.step < training.schedule.steps:
            return
        is_whole = self._report(config, training, sources) if config.log.report else True
        if backend.rank == 0:
            self._give_verdict(config, loop.step)
        if is_whole:
            recorder.finish()

    def _settle_settings(self) -> tuple[Config, Network]:
        """Settle the settings that depend on the initial weights, the backbone and the images."""
        config = self.unsettled_config
        typed = self.request.typed
        host = self.backend.host
        if "train.batch_size" in typed:
            scaling.check_batch(config.train.batch_size, self.backend.world_size)
        check_optimizer(config.optim)
        if config.train.minutes and not self.resumes:
            config = with_trial_length(config, self.step, typed)
        if config.model.init and self.checkpoint is None:
            named = config.model if "model.name" in typed else None
            self.initial = share_weights("model.init", config.model.init, named, host)
            config = settling.with_architecture_of(self.initial.spec, config, typed)
        if self.checkpoint is None:
            settling.check_new_data(config, typed)
            settling.check_new_model(config)
            config = self._with_bands(config)
            if fitting.fits_itself(config):
                config = self._fitted(config)
            settling.check_new_size(config, typed, self.log)
        elif self.is_branch and "data.root" in typed:
            config = self._with_bands(config)
        network = Network(config.model, config.projector, config.seed)
        config = settling.with_possible_patch_drop(config, network.backbone, typed, self.log)
        if self.checkpoint is None:
            config = settling.with_possible_start(config, network.backbone, typed)
            self._start(network.backbone, config)
        images = len(self.sources["train"])
        ranks = self.backend.world_size
        if self.checkpoint is None:
            devices = scaling.Devices.of(self.backend.device.type, ranks)
            config = scaling.scale_new_run(config, typed, images, devices, self.log)
        elif self.is_branch:  # It keeps its batch, as far as the images and the ranks allow.
            config = scaling.scale(config, typed, images, scaling.Devices(ranks), self.log)
        return settling.with_blocks_that_fit(config, network.backbone, images), network

    def _with_bands(self, config: Config) -> Config:
        survey = Survey(self.sources["train"], self.backend.host.working_alone)
        if self.is_branch:
            return self._chosen_once(lambda: settling.with_bands_of_branch(config, survey))
        start = self.initial.spec.model_input if self.initial else None
        typed = self.request.typed
        return self._chosen_once(lambda: settling.with_bands(config, typed, survey, start))

    def _fitted(self, config: Config) -> Config:
        backend = self.backend
        images = self.sources["train"]
        threads = backend.host.all_gather_objects(backend.threads())
        cores = sum(threads) if backend.device.type == "cpu" else None

        def fit() -> tuple[Config, list[str]]:
            side = fitting.typical_side(images, backend.host.working_alone)
            return fitting.fit(config, self.request.typed, len(images), side, cores)

        return self._chosen_once(fit)

    def _chosen_once(self, choose: Callable[[], tuple[Config, list[str]]]) -> Config:
        """Rank 0 chooses settings and says why, and all ranks take them."""

        def as_plain_data() -> Settings:
            config, reasons = choose()
            for line in reasons:
                self.log.info(line)
            return flatten(config)

        return unflatten(self.backend.host.from_first_rank(as_plain_data), Config)

    def _start(self, backbone: torch.nn.Module, config: Config) -> None:
        """Give a new run's backbone its start, and keep that unless the seed alone decides it."""
        if self.initial:
            self.initial.with_channels(len(config.model.mean)).load_into(backbone)
        elif config.model.structured_start:
            settling.structure_start(backbone, config, self.sources["train"], self.backend.host)
        else:
            return
        tensors = map_tensors(torch.clone, dict(backbone.state_dict()))
        self.initial = Weights(config.model.init or "untrained", ModelSpec.of_run(config), tensors)

    @functools.cached_property
    def index(self) -> Index:
        """All ranks first use it together. A scan may take long, so it waits until it is needed."""
        return self.backend.host.from_first_rank(lambda: self._own_index)

    @functools.cached_property
    def sources(self) -> dict[str, Source]:
        return open_index(self.index, self.unsettled_config.data)

    def _find_start(self, config: Config) -> Weights | None:
        """All ranks call it together. A branch has the start of the run that it comes from."""
        if self.initial:
            return self.initial
        folder = self.folder if self.backend.rank == 0 else None
        if folder and self.is_branch:
            source = find_checkpoint(config.resume)
            folder = run_folder_at(source.run) if source and source.run else None
        return start_of(config, folder, self.backend.host)

    def _start_model(self) -> torch.nn.Module | None:
        start = self.find_start()
        return start.backbone() if start else None

    def _report(self, config: Config, training: Training, sources: dict[str, Source]) -> bool:
        """Write report.html, and return False if a signal stopped that.

        The run is saved by now, so a failure here is only a warning.
        """
        learner = training.learner
        tensors = map_tensors(torch.Tensor.cpu, backbone_of(learner.network.state_dict()))
        steps = training.schedule.steps
        run = {
            "settings": flatten(config),
            "step": steps,
            "total_steps": steps,
            "folder": self.path,
        }
        weights = Weights(self.location, ModelSpec.of_run(config), tensors, run=run)
        out = Path(self.path, "report.html")
        host = self.backend.host
        try:
            with host.watchdog.allowing(COMPILING_SECONDS if learner.compiles else 0):
                write_report(weights, self.find_start(), sources, training.extractor, out)
            self.log.info(f"The report is {out}")
        except ReportedElsewhere:
            pass
        except Interrupted:
            self.log.info("Stopped before the report. `simclr report` writes it.")
            return False
        except (RunError, OSError) as error:
            self.log.warning(f"Could not write the report: {error}")
        return True

    def _give_verdict(self, config: Config, step: int) -> None:
        lines = RunFolder(self.folder.path).metrics()
        self.log.info(*verdict(lines, score_at(lines, step), config, self.location))

    def _open(self) -> dict[str, Any]:
        """Rank 0 finds the run, and returns plain data that can travel to the other ranks."""
        folder = self.folder = choose_folder(self.request, self.job_id, self.restarted)
        self.stack.callback(folder.release)
        if self.backend.rank_0_may_move and not is_url(folder.location):
            self.log.warning(
                f"Only this host has {folder.location}, and rank 0 may be on another next time. "
                "Unless the hosts share that folder, give run_dir a gs:// URL."
            )
        if folder.record() or folder.checkpoints():
            folder.claim(self.log)
        self.found_record = folder.record()
        settings, checkpoint = resolve(self.request, folder, self.restarted, self.log)
        return {
            "location": folder.location,
            "path": str(folder.path),
            "resumes": bool(folder.checkpoints()),
            "settings": settings,
            "checkpoint": checkpoint,
        }

    @functools.cached_property
    def _own_index(self) -> Index:
        """Rank 0's index of the images. That of a run that goes on is checked against the data."""
        data = self.unsettled_config.data
        tick = self.backend.host.working_alone
        if not self.resumes:
            return build_index(data, tick)
        skipped = SkippedFile(self.folder.path / "skipped.tsv").reasons
        try:
            index, notes = changes_since(self.folder.index(), data, skipped, tick)
        except OtherImages as error:
            checkpoint = shlex.quote(str(self.folder.newest_checkpoint()))
            raise OtherImages(
                f"{error} Restore them, or add resume=never to train afresh on what is there. "
                f"To go on from this run's weights, add resume={checkpoint} and another run_dir."
            ) from None
        for note in notes:
            self.log.info(note)
        return index

    def _recorder(self, config: Config, index: Index, start: Weights | None) -> Recorder:
        self.folder.claim(self.log)
        if self.folder.record() != self.found_record:
            raise RunError(
                f"Another job has begun a run in {self.location}. Run the command again."
            )
        record: dict[str, Any] = {
            "job": self.job_id,
            "branched_from": branch_point(flatten(config)),
            "typed_recipe": "recipe" in self.request.typed,
        }
        if not self.resumes:
            record["recipe_settings"] = recipe_settings(config.recipe)
            tick = self.backend.host.watchdog.beat
            self.folder.begin(record, with_fingerprints(index, self.sources, tick))
        elif not self.found_record:
            self.folder.write_record(record)
        if start:  # The run keeps a copy, since the source may change or go.
            with whole_folder(self.folder.path / "start") as partial:
                write_timm_files(start.tensors, start.spec, partial)
        saved_step = self.step if self.resumes else None
        final = FinalModel("backbone", ModelSpec.of_run(config))
        recorder = Recorder(self.folder, config, final, saved_step, self.log)
        return self.stack.enter_context(closing(recorder))
