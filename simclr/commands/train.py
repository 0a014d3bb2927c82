"""`simclr train`: locate the run, plan it, build its parts and hand them to the loop."""

import functools
import shlex
from pathlib import Path
from typing import Any

import torch

from simclr import log
from simclr.commands.context import Context, command
from simclr.commands.report import write_report
from simclr.config.compose import Request
from simclr.config.schema import Config
from simclr.config.settings import flatten
from simclr.data import changes
from simclr.data.collection import Collection, Splits, describe_splits, open_splits
from simclr.data.manifest import Manifest, build_manifest
from simclr.distributed.collectives import map_tensors
from simclr.distributed.host import HostChannel
from simclr.errors import Interrupted, ReportedElsewhere, RunError, UnclearLabels
from simclr.evaluation.monitor import MAX_QUERIES
from simclr.evaluation.splits import Folds, labelled_images
from simclr.model.backbone import Network
from simclr.model.spec import ModelSpec
from simclr.model.structured_start import structure_for
from simclr.model.timm_folder import loading_line
from simclr.plan import pretraining
from simclr.plan.duration import tell_duration, within_minutes
from simclr.plan.image_size_and_depth import Sized, choose_size_and_depth
from simclr.plan.resolve import RunPlan, with_absolute_roots
from simclr.reporting.tables import SkippedFile
from simclr.reporting.verdict import score_at, verdict
from simclr.runs.ending import Ending, FindStart
from simclr.runs.folder import RunFolder
from simclr.runs.locate import Run, branch_point, default_name, locate
from simclr.runs.object_storage import run_folder_at
from simclr.runs.recorder import FinalModel, mend_backbone, recording
from simclr.runs.weights import Weights, find_checkpoint, of_checkpoint, start_of
from simclr.training.build import (
    Training,
    build_training,
    check_batch,
    describe_job,
    pretraining_task,
)
from simclr.training.compile_watch import COMPILING_SECONDS
from simclr.training.loop import Loop, Result


@command
def train(context: Context) -> str:
    """Return the run folder's path on rank 0's host. Nothing is written until all checks pass."""
    request = context.request
    backend = context.backend
    host = backend.host
    run = locate(request, default_name(request), backend, context.stack)
    config = with_absolute_roots(pretraining.config_before_rules(request, run))
    result = None
    if run.checkpoint and host.from_first_rank(lambda: _has_ended(run, config)):
        if host.from_first_rank(lambda: _conclude_if_complete(run, config)):
            return run.path
        result = run.checkpoint["result"]
    pretraining.check_request(config, request, run)
    if "train.batch_size" in request.stated:
        check_batch(config.train.batch_size, backend.world_size)
    initial = context.initial_weights(config, run)
    manifest = host.from_first_rank(lambda: _manifest(run, config).as_stored())
    splits = open_splits(Manifest.of_stored(manifest), config.data)
    log.row("run folder", run.location)
    describe_splits(splits)
    _warn_of_useless_labels(splits)

    facts = context.facts(len(splits["train"]), initial)
    plan = RunPlan(config).by_first_rank(
        lambda: pretraining.plan_pretraining(config, run, splits["train"], facts), host
    )
    if backend.rank == 0 and not (run.checkpoint or request.earlier_jobs):
        pretraining.mention_similar_run(plan, run.location)
    sized = Sized(plan)
    if config.train.minutes and initial:
        sized = choose_size_and_depth(plan, facts, initial, splits, backend)
    plan = sized.plan
    config = plan.config
    network = Network(config.model, config.projector, config.seed)
    find_start = _give_start(network, config, run, initial, splits["train"], host)
    if config.train.minutes and not run.resumes:
        config = within_minutes(plan, facts, network, splits, run, request.began, backend).config

    def start_model() -> torch.nn.Module | None:
        start = find_start()
        return start.backbone() if start else None

    task = pretraining_task(network, config)
    training = build_training(
        task, config, splits, backend, run.checkpoint, run.is_branch, start_model
    )
    run.checkpoint = None
    describe_job(config, training)
    if not config.train.minutes or run.resumes:
        tell_duration(config, training)

    # The run keeps a copy of a start that its seed does not decide, since the source may go.
    keeps_start = (config.model.init or config.model.structured_start) and not run.resumes
    start = find_start() if keeps_start else None
    record = run.record if run.resumes and run.record else _new_record(request, run, sized)
    ending = Ending(config, training, find_start, record, sized.of_download)
    final = FinalModel("backbone", ModelSpec.of_run(config))
    with recording(run, config, final, record, splits["train"].manifest, start) as recorder:
        loop = Loop(training, recorder, run.resumes, ending, result)
        loop.run()
        if loop.step == training.schedule.steps:
            is_whole = not config.log.report or _report(loop, run, training, splits, find_start)
            _give_verdict(run, config, loop.step, loop.result)
            if is_whole:
                recorder.finish()
    return run.path


def _new_record(request: Request, run: Run, sized: Sized) -> dict[str, Any]:
    config = sized.plan.config
    # Whoever states a length, or branches from a checkpoint, wants the trained weights.
    wants_trained = run.is_branch or request.stated.keys() & {"train.steps", "train.epochs"}
    return {
        "job": run.job,
        "branched_from": branch_point(flatten(config)),
        "may_deliver_start": bool(config.model.init and not wants_trained),
        "choosing_queries": sized.choosing_queries,
    }


def _warn_of_useless_labels(splits: Splits) -> None:
    val_root = splits["train"].config.val_root
    try:
        if labelled_images(splits)[1] is None and val_root:
            log.warning(
                f"data.val_root={val_root} has no labels, so it scores nothing. "
                "Point it at a folder for each class, or at a list with a label column."
            )
        elif splits["train"].manifest.groups is not None and splits["train"].manifest.classes:
            Folds.of(splits, seed=0, most_queries=MAX_QUERIES)
    except UnclearLabels as error:
        log.warning(f"The run will have no score. {error}")


def _manifest(run: Run, config: Config) -> Manifest:
    """Rank 0 lists the images of a new run, or checks those of one that continues."""
    assert run.folder is not None
    if not run.resumes:
        return changes.with_fingerprint(open_splits(build_manifest(config.data), config.data))
    skipped = SkippedFile(run.folder.path / "skipped.tsv").reasons
    try:
        return changes.updated(run.folder.manifest(), config.data, skipped)
    except changes.OtherImages as error:
        raise changes.OtherImages(
            f"{error} Restore them, or add resume=never to train afresh on what is there. To go "
            f"on from this run's weights, add resume={shlex.quote(run.newest)} and another run_dir."
        ) from None


def _give_start(
    network: Network,
    config: Config,
    run: Run,
    initial: Weights | None,
    images: Collection,
    host: HostChannel,
) -> FindStart:
    """Give the network its weights. The run's start is only loaded if a score needs it."""
    spec = ModelSpec.of_run(config)
    folder = run.folder
    if run.checkpoint:
        network.load_state_dict(run.checkpoint["model"])
        if folder and run.is_branch:  # A branch has the start of the run that it comes from.
            source = find_checkpoint(config.resume)
            folder = run_folder_at(source.run) if source and source.run else None
        return functools.cache(lambda: start_of(config, folder, host))
    backbone = network.backbone
    if initial:
        initial.as_start_of(config).load_into(backbone)
    elif config.model.structured_start:  # Rank 0 does it, so that all layouts have the same start.
        work = functools.partial(structure_for, backbone, images, spec, config.seed)
        backbone.load_state_dict(host.from_first_rank(work))
    tensors = map_tensors(torch.clone, dict(backbone.state_dict()))
    return lambda: Weights(config.model.init or "untrained", spec, tensors)


def _has_ended(run: Run, config: Config) -> bool:
    """A job that a signal stopped after its last step has left the ending undone."""
    folder = run.folder
    assert folder is not None and run.checkpoint is not None
    result = run.checkpoint["result"]
    if result is None or not run.has_finished:
        return False
    # Before there were readouts, the result was empty, and the ending was a score.
    is_scored = not config.eval.every or score_at(folder.metrics(), run.step)
    return bool(result or is_scored or folder.backbone.exists())


def _conclude_if_complete(run: Run, config: Config) -> bool:
    """Mend an ended run's backbone and repeat its verdict, or return False if it lacks a report."""
    folder = run.folder
    assert folder is not None and run.checkpoint is not None
    has_images = True
    try:
        _manifest(run, config)
    except changes.OtherImages:
        raise
    except RunError as error:
        has_images = False
        log.warning(f"Cannot check that the images are still this run's. {error}")
    mend_backbone(folder, run.checkpoint, config)
    if has_images and config.log.report and not (folder.path / "report.html").exists():
        log.info("The run has finished, and only its report is missing.")
        return False
    log.info(
        f"{run.location} has already finished its {run.step:,} steps. Load it with:",
        f"  {loading_line(folder.backbone)}",
        "To train again, add resume=never.",
    )
    _give_verdict(run, config, run.step, run.checkpoint["result"])
    return True


def _report(
    loop: Loop, run: Run, training: Training, splits: Splits, find_start: FindStart
) -> bool:
    """Return False if a signal stopped it. The run is saved, so a failure is only a warning."""
    learner = training.learner
    weights = of_checkpoint(loop.state(), run.location, run.path)
    weights.tensors = map_tensors(torch.Tensor.cpu, weights.tensors)
    readout = (loop.result or {}).get("readout")
    extractor = training.extractor
    out = Path(run.path, "report.html")
    try:
        with learner.backend.host.watchdog.allowing(COMPILING_SECONDS if learner.compiles else 0):
            write_report(weights, find_start(), splits, extractor, readout, training.monitor, out)
        log.info(f"The report is {out}")
    except ReportedElsewhere:
        pass
    except Interrupted:
        log.info("Stopped before the report. `simclr report` writes it.")
        return False
    except (RunError, OSError) as error:
        log.warning(f"Could not write the report: {error}")
    return True


def _give_verdict(run: Run, config: Config, step: int, result: Result | None) -> None:
    if run.folder:
        lines = RunFolder(run.folder.path).metrics()
        delivers_start = "start" in (result or {})
        log.info(*verdict(lines, score_at(lines, step), config, run.location, delivers_start))
