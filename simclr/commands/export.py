"""`simclr export`: write a timm folder with a model card and ONNX, and verify both models."""

import importlib.util
import logging
import os
import warnings
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from simclr.commands._shared import Setup, command
from simclr.config.schema import ExportConfig
from simclr.config.settings import as_yaml, unflatten, with_settings
from simclr.data.sources.builtin import DESCRIPTIONS
from simclr.errors import RunError, SettingsError
from simclr.model.timm_folder import loading_line, whole_folder, write_timm_files
from simclr.reporting.verdict import describe_result
from simclr.runs.weights import Weights

TOLERANCE = 1e-4  # This is relative to the largest feature, or absolute if that is below 1.


@command
def export(setup: Setup) -> None:
    config = unflatten(setup.request.settings, ExportConfig)
    weights, log = setup.weights, setup.log
    out = Path(config.out or "exported")
    if out.exists() and (not out.is_dir() or os.listdir(out) or out.samefile(".")):
        raise SettingsError(f"out={out} is in use. Name a new folder.")
    has_onnx = all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime")))
    if config.onnx is True and not has_onnx:
        raise SettingsError('ONNX needs its extra. Run pip install ".[onnx]" in the checkout.')
    model = weights.backbone().float().eval()
    shape = weights.spec.model_input.shape
    images = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), whole_folder(out) as partial:
        expected = model(images)
        write_timm_files(model.state_dict(), weights.spec, partial)
        loaded = timm.create_model(f"local-dir:{partial}", pretrained=True).eval()
        log.info(_compare("timm", loaded(images), expected))
        if config.onnx and has_onnx:
            features = _through_onnx(model, images, partial / "model.onnx")
            log.info(_compare("ONNX", features, expected))
        elif config.onnx:
            log.info('For ONNX as well, run pip install ".[onnx]".')
        (partial / "README.md").write_text(_model_card(weights), "utf-8", "backslashreplace")
    log.info(f"Wrote {out}. Load it with:\n  {loading_line(out)}")


def _compare(name: str, actual: Tensor, expected: Tensor) -> str:
    difference = float((actual - expected).abs().max())
    if not difference <= TOLERANCE * max(1.0, float(expected.abs().max())):
        raise RunError(
            f"The {name} export's features are off by {difference:.2g}, so nothing was written."
        )
    return f"{name:<11}loaded again: its features are off by {difference:.1g} at most"


def _through_onnx(model: nn.Module, images: Tensor, path: Path) -> Tensor:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The exporter warns about its own internals.
        torch.onnx.export(
            model,
            (images[:2],),  # The check below uses another batch size, to test the dynamic axis.
            path,
            input_names=["images"],
            output_names=["features"],
            dynamic_shapes=({0: "batch"},),
            external_data=False,
            dynamo=True,
            verbose=False,
        )
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _model_card(weights: Weights) -> str:
    given, config = weights.spec.model_input, weights.config
    facts: dict[str, object] = {
        "input": f"{given.size} px RGB, centre {given.crop_fraction} of the shorter side",
        "interpolation": given.interpolation,
        "mean": given.mean,
        "std": given.std,
    }
    if config and weights.run:
        facts |= {
            "recipe": config.recipe,
            "data": os.path.basename(config.data.root or DESCRIPTIONS[config.data.builtin]),
            "steps": f"{weights.run['step']:,} of {weights.run['total_steps']:,}",
            "batch": config.train.batch_size,
        } | _scores(weights, weights.run["step"])
    else:
        facts["source"] = os.path.basename(weights.source)
    listed = "\n".join(f"{name}: {value}" for name, value in facts.items())
    blocks = {
        "An image backbone, exported by simclr-vit.": listed,
        "Load it with timm:": loading_line(Path("THIS_FOLDER")),
    }
    if config:
        # A card gets published, so it leaves out the paths of this machine.
        init = config.model.init and os.path.basename(config.model.init)
        private = dict.fromkeys(["data.root", "data.val_root", "run_dir"])
        config = with_settings(config, private | {"resume": "auto", "model.init": init})
        blocks["It was pretrained with SimCLR and these settings:"] = as_yaml(config)
    card = ["---", "library_name: timm", "pipeline_tag: image-feature-extraction", "---", ""]
    card += [f"# {weights.spec.architecture}"]
    for title, text in blocks.items():
        # The text is indented as a code block, so that no name in it is read as Markdown.
        card += ["", title, "", *(f"    {line}" for line in text.splitlines())]
    return "\n".join(card) + "\n"


def _scores(weights: Weights, step: int) -> dict[str, str]:
    """Return the run's scores that were measured on exactly these weights."""
    folder = weights.folder
    scores = {}
    for line in folder.metrics() if folder else []:
        if line["step"] == step and line.get("knn_top1") is not None:
            scores["kNN top-1 during training"] = f"{line['knn_top1']:.2%}"
    results = weights.eval_results()
    return scores | {name: describe_result(result) for name, result in results.items()}
