"""What holds of every pass over images without a gradient: its batch, its kernels, its values."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from tiny import single_process

import simclr
from simclr.cli import main
from simclr.data.preprocessing import Preprocessing
from simclr.evaluation.features import Extractor, scoring_batch


def test_the_batch_follows_the_memory_and_not_the_training_batch(train):
    backend = single_process()
    vit = timm.create_model("vit_tiny_patch16_224", num_classes=0, depth=1)
    images = Preprocessing(224, 1, [0] * 3, [1] * 3)
    widest_layer = 197 * 768 * 4
    for memory, expected in {0: 1, 40 * widest_layer: 10, 2**40: 256}.items():
        backend.scoring_memory = lambda memory=memory: memory
        assert scoring_batch(vit, images, "auto", backend) == expected
    assert scoring_batch(vit, images, 5, backend) == 5
    run = train("run", "train.batch_size=3", "train.steps=1")
    assert "scoring    in batches of 256 images" in (run / "train.log").read_text()


def test_a_commands_model_gets_the_backends_kernels():
    vit = timm.create_model("vit_tiny_patch16_224", num_classes=0, depth=1, img_size=32)
    assert vit.blocks[0].attn.fused_attn
    images = Preprocessing(32, 1, [0] * 3, [1] * 3)
    Extractor(vit, images, "fp32", 1, 0, single_process()).with_model(vit)
    assert not vit.blocks[0].attn.fused_attn


def weights_with(name, factor, run):
    shutil.copytree(run / "backbone", "weights")
    tensors = load_file("weights/model.safetensors")
    save_file(tensors | {name: tensors[name].float() * factor}, "weights/model.safetensors")
    return "weights=weights"


@pytest.mark.parametrize("command", ["embed", "predict", "neighbours", "eval"])
def test_features_that_overflow_are_refused_and_the_cure_works(unbroken, pictures, command, capsys):
    weights = weights_with("blocks.0.mlp.fc1.weight", 1e7, unbroken)
    typed = [command, weights, f"data.root={pictures}/train", f"data.val_root={pictures}/val"]
    typed += ["device=cpu", "data.workers=0"]
    assert main([*typed, "train.precision=fp16"]) == 1
    assert ".png are not finite. Add train.precision=fp32" in capsys.readouterr().err
    assert {path.parts[0] for path in Path().rglob("*") if path.is_file()} == {"weights"}
    assert main([*typed, "train.precision=fp32"]) == 0
    if command == "embed":
        assert np.isfinite(np.load("embeddings.npz")["embeddings"]).all()


def test_a_program_gets_an_error_for_features_that_are_not_finite(unbroken, pictures):
    weights_with("blocks.0.mlp.fc1.weight", 1e7, unbroken)
    backbone = simclr.load("weights")
    image = pictures / "val/red/00.png"
    assert np.isfinite(backbone.embed([image])).all()
    backbone.model.to(torch.float16)
    with pytest.raises(simclr.Error, match=r"not finite in torch\.float16"):
        backbone.embed([image])
