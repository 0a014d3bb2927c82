"""`simclr export`: write a model for timm, transformers or ONNX, with its model card."""

import importlib.util
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from simclr import log
from simclr.commands.context import Context, command
from simclr.config.commands import ExportConfig
from simclr.config.schema import Config
from simclr.config.settings import as_yaml, unflatten, with_settings
from simclr.data.bands import listed
from simclr.data.labels.names import is_clutter
from simclr.data.sources.builtin import DESCRIPTIONS
from simclr.errors import SettingsError, escaped
from simclr.files import write_folder
from simclr.model.backbone import patch_size
from simclr.model.export_checks import check_export
from simclr.model.onnx_export import write_onnx
from simclr.model.readout import with_readout
from simclr.model.timm_folder import READOUT_FILE, loading_line, write_tensors, write_timm_folder
from simclr.model.transformers_export import write_transformers_files
from simclr.reporting.measures import NAMES, describe_result, measure_in, shown
from simclr.runs.weights import Weights


@command
def export(context: Context) -> None:
    config = unflatten(context.request.settings, ExportConfig)
    weights = context.weights
    out = context.output("exported", {"{out}": None})
    _check_out(out)
    has_onnx = all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime")))
    if (config.onnx is True or config.format == "onnx") and not has_onnx:
        raise SettingsError('ONNX needs its extra. Run pip install ".[onnx]" in the checkout.')
    if config.format == "transformers" and not importlib.util.find_spec("transformers"):
        raise SettingsError('That format needs an extra. Run pip install ".[transformers]".')
    if weights.classifier and config.format == "transformers":
        log.warning("format=transformers holds the backbone alone. format=timm keeps the head.")
        weights = replace(weights, classifier=None, head=None)
    if weights.spec.preprocessing.rounds_down and config.format == "timm":
        log.info("timm may place the centre crop one pixel further on than transformers does.")
        weights = replace(weights, spec=weights.spec.but(rounds_down=False))
    classes = weights.classifier[0] if weights.classifier else None
    model = weights.whole_model().float().eval()
    spec = weights.spec
    with torch.no_grad(), write_folder(out) as partial:
        if config.format == "timm":
            tensors = model.state_dict()
            write_timm_folder(tensors, spec, partial, classes, weights.readout, weights.head)
        elif config.format == "transformers":
            write_transformers_files(model, spec, partial)
            if weights.readout:
                write_tensors(weights.readout, partial / READOUT_FILE)
        if config.format != "onnx":
            log.row(config.format, check_export(config.format, partial, model, spec, classes))
        if config.format == "onnx" or (config.onnx and has_onnx):
            onnx = partial / "model.onnx"
            write_onnx(model, weights.readout, weights.head, spec, classes, onnx)
            expected = with_readout(model, weights.to_logits if classes else weights.readout)
            log.row("ONNX", check_export("onnx", partial, expected, spec, classes))
        elif config.onnx:
            log.info('For ONNX as well, run pip install ".[onnx]".')
        card = _model_card(weights, config.format)
        (partial / "README.md").write_text(card, "utf-8", "backslashreplace")
        for name in os.listdir(partial):
            if os.path.lexists(out / name):
                raise SettingsError(f"{out / name} appeared during the export. Name another out.")
    kind = f"a classifier of {len(classes):,} classes" if classes else "a backbone with no head"
    log.info(f"Wrote {out}, {kind}. Load it with:", f"  {_loading_line(out, config.format)}")


def _loading_line(folder: Path, library: str) -> str:
    if library == "timm":
        return loading_line(folder)
    if library == "onnx":
        return f"onnxruntime.InferenceSession({str(folder / 'model.onnx')!r})"
    return f"transformers.AutoModel.from_pretrained({str(folder)!r})"


def _check_out(out: Path) -> None:
    if out.is_symlink() and not out.exists():
        raise SettingsError(f"out={out} links to nothing. Make that folder, or name another.")
    if out.exists():
        is_empty = out.is_dir() and all(map(is_clutter, os.listdir(out)))
        if not is_empty or out.samefile("."):
            raise SettingsError(f"out={out} is in use. Name a new folder.")
    try:
        str(out).encode()
    except UnicodeEncodeError:
        raise SettingsError(
            f"out={out} is not UTF-8, so timm could not load from it. Name another."
        ) from None


def _model_card(weights: Weights, library: str) -> str:
    preprocessing = weights.spec.preprocessing
    config = weights.config
    channels = f"of bands {listed(preprocessing.bands.numbers)}" if preprocessing.bands else "RGB"
    facts: dict[str, object] = {"timm architecture": weights.spec.architecture}
    if weights.spec.arguments:
        facts["timm arguments"] = weights.spec.arguments
    facts["input"] = f"{preprocessing.size} px {channels}, {preprocessing.describe_crop()}"
    if preprocessing.bands and preprocessing.bands.value_range:
        low, high = preprocessing.bands.value_range
        facts["scaling"] = f"from {low:g} and {high:g} to 0 and 1, clipped, before mean and std"
    facts["interpolation"] = preprocessing.interpolation
    facts["mean"] = preprocessing.mean
    facts["std"] = preprocessing.std
    if weights.readout:
        facts["readout"] = f"a linear map to {len(weights.readout['weight'])} features"
    if config and weights.run:
        steps = 0 if weights.is_start else weights.run["step"]
        facts |= {
            "recipe": config.recipe,
            "trained on": _name_of(config.data.root, config),
            "steps": f"{steps:,} of {weights.run['total_steps']:,}",
            "batch": config.train.batch_size,
        } | _scores(weights, config, weights.run["step"])
    else:
        facts["source"] = os.path.basename(weights.source)
    kind = "backbone"
    if weights.classifier:
        kind = "classifier"
        facts["classes"] = ", ".join(map(str, weights.classifier[0]))
    lines = "\n".join(escaped(f"{name}: {value}") for name, value in facts.items())
    blocks = {
        f"An image {kind}, exported by simclr-vit.": lines,
        f"Load it with {library}:": _loading_line(Path("THIS_FOLDER"), library),
    }
    if config:
        # A card gets published, so it leaves out the paths of this machine.
        init = config.model.init and os.path.basename(config.model.init)
        private = dict.fromkeys(["data.root", "data.val_root", "run_dir"])
        settings = as_yaml(with_settings(config, private | {"resume": "auto", "model.init": init}))
        if config.data.root:  # Without its root, this key would name the wrong images.
            settings = settings.replace(f"  builtin: {config.data.builtin}\n", "")
        blocks["It was pretrained with SimCLR and these settings:"] = settings
    task = "image-classification" if weights.classifier else "image-feature-extraction"
    card = ["---", f"library_name: {library}", f"pipeline_tag: {task}", "---", ""]
    card += [f"# {_title(weights, kind)}"]
    for title, text in blocks.items():
        # The text is indented as a code block, so that no name in it is read as Markdown.
        card += ["", title, "", *(f"    {line}" for line in text.splitlines())]
    return "\n".join(card) + "\n"


def _title(weights: Weights, kind: str) -> str:
    """timm's name may say another size than the model has, so the title comes from the model."""
    model: Any = weights.spec.build()
    parameters = sum(each.numel() for each in model.parameters())
    patch = patch_size(weights.spec.architecture, weights.spec.arguments)
    patches = f" in patches of {patch}" if patch > 1 else ""
    return (
        f"{type(model).__name__} {kind} for {weights.spec.preprocessing.size} px{patches}, "
        f"with {parameters:,} parameters"
    )


def _name_of(root: str | None, config: Config) -> str:
    return os.path.basename(root) if root else DESCRIPTIONS[config.data.builtin]


def _scores(weights: Weights, config: Config, step: int) -> dict[str, str]:
    """Return the run's scores that were measured on exactly these weights."""
    folder = weights.folder
    data = config.data
    scores = {}
    prefix = "start_knn_" if weights.is_start else "knn_"
    for line in folder.metrics() if folder else []:
        if line["step"] == step and (measure := measure_in(line)):
            value: Any = line[prefix + measure]
            scores[f"kNN {NAMES[measure]} during training"] = shown(measure, value)
            scores["that was scored on"] = _name_of(data.val_root or data.root, config)
    results = weights.eval_results()
    return scores | {name: describe_result(result) for name, result in results.items()}
