"""Other people's weights give the features that their own library gives."""

import argparse
import json
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from processes import module, unavailable
from timm.models._hub import save_for_hf
from tiny import last_checkpoint

import simclr
from simclr.cli import main
from simclr.config.schema import ModelConfig
from simclr.distributed.host import HostChannel
from simclr.runs.weights import backbone_of, share_weights

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
SHORT = ["device=cpu", "train.batch_size=12", "train.steps=2", "eval.every=0", "log.report=false"]
GATED = {"use_gated_mlp": True, "hidden_act": "silu", "query_bias": False, "value_bias": False}
# For each case: the class in transformers, its config's keys, and the side of the test images.
TRANSFORMERS = {
    "vit": ("ViTModel", {"intermediate_size": 44}, 32),
    "vit with a head, resized": ("ViTForImageClassification", {"qkv_bias": False}, 48),
    "dinov2, shrunk": ("Dinov2Model", {}, 16),
    "dinov2 with swiglu": ("Dinov2ForImageClassification", {"use_swiglu_ffn": True}, 32),
    "registers, shrunk": ("Dinov2WithRegistersModel", {"num_register_tokens": 3}, 16),
    "registers with swiglu": ("Dinov2WithRegistersModel", {"use_swiglu_ffn": True}, 48),
    "dinov3": ("DINOv3ViTModel", {"num_register_tokens": 4, "rope_theta": 50.0}, 32),
    "dinov3, gated": ("DINOv3ViTModel", {"intermediate_size": 72, **GATED}, 24),
}


def find(location, name=None):
    return share_weights("weights", str(location), name and ModelConfig(name=name), HostChannel())


def noise(size, channels=3):
    return torch.randn(2, channels, size, size, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def scrambled(model):
    """No tensor is left at 0 or 1, where a mistake would not show."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def tiny_transformer(name, **keys):
    kind = getattr(module("transformers"), name)
    return scrambled(kind(kind.config_class(image_size=32, **SMALL | keys)))


@torch.no_grad()
def assert_features(weights, images, expected):
    ours = weights.at_size(images.shape[-1]).backbone().eval()(images)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


@torch.no_grad()
def class_tokens(model, images):
    options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    backbone = model.base_model if hasattr(model, "classifier") else model
    return backbone(images, **options).last_hidden_state[:, 0]


def error_of(capsys, *typed):
    assert main(list(typed)) == 2
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("case", TRANSFORMERS)
def test_a_transformers_folder_loads_trains_and_ends_in_plain_timm(case, pictures):
    name, keys, size = TRANSFORMERS[case]
    model = tiny_transformer(name, **keys)
    model.save_pretrained("saved", max_shard_size="50KB" if "shrunk" in case else "1GB")
    expected = class_tokens(model, noise(size))
    assert_features(find("saved"), noise(size), expected)

    typed = [f"data.root={pictures}", "model.init=saved", f"model.image_size={size}", "optim.lr=0"]
    run = simclr.train(*SHORT, *typed, "train.micro_batch_size=5")
    plain = timm.create_model(f"local-dir:{run}/backbone", pretrained=True).eval()
    torch.testing.assert_close(plain(noise(size)), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_a_hub_id_gives_transformers_features_from_the_files_on(name, pictures):
    transformers = module("transformers")
    try:
        model = transformers.AutoModel.from_pretrained(name).eval()
    except OSError as error:
        unavailable(f"the model hub is out of reach: {error}")
    # The default processor resizes with torchvision, whose pixels differ from Pillow's by a level.
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    paths = sorted(pictures.glob("val/red/*"))[:2]
    Path("two").mkdir()
    for path, size in zip(paths, [(303, 256), (256, 400)], strict=True):
        simclr.read_image(path).resize(size).save(Path("two", path.name))
    images = [simclr.read_image(path) for path in sorted(Path("two").iterdir())]
    expected = class_tokens(model, processor(images, return_tensors="pt").pixel_values)
    typed = ["data.root=two", "device=cpu", "train.micro_batch_size=2"]
    assert main(["embed", f"weights={name}", *typed]) == 0
    np.testing.assert_allclose(np.load("embeddings.npz")["embeddings"], expected, rtol=0, atol=1e-4)
    if "dinov2" in name:
        assert main(["export", f"weights=hf-hub:{name}", "model.image_size=56", "onnx=false"]) == 0
        assert_features(find("exported"), noise(56), class_tokens(model, noise(56)))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"hidden_act": "relu"}, "hidden_act=relu"),
        ({"layer_norm_eps": 1e-3}, "layer_norm_eps=0.001"),
        ({"model_type": "swin"}, "model_type is swin"),
        ({"num_hidden_layers": 3}, "fits only in part"),
    ],
)
def test_a_model_that_timm_would_compute_differently_is_refused(keys, said, capsys):
    tiny_transformer("ViTModel").save_pretrained("saved")
    config = Path("saved/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    assert said in error_of(capsys, "embed", "weights=saved", "device=cpu")


@pytest.mark.parametrize(("channels", "safe"), [(3, True), (1, False)])
def test_a_folder_that_timm_saved_keeps_its_arguments(channels, safe, pictures):
    arguments = {"img_size": 32, "depth": 2, "global_pool": "avg", "in_chans": channels}
    model = scrambled(timm.create_model("vit_tiny_patch16_224", num_classes=5, **arguments))
    save_for_hf(model, "saved", model_args=arguments, safe_serialization=safe)
    images = noise(32, channels)
    expected = model.forward_head(model.forward_features(images), pre_logits=True)
    images = images.expand(-1, 3, -1, -1)
    assert_features(find("saved"), images, expected)
    typed = [*SHORT, f"data.root={pictures}", "model.init=saved", "optim.lr=0"]
    simclr.train(*typed, "train.stop_at_step=1")
    assert_features(find(simclr.train(*typed)), images, expected)


def test_bare_state_dicts_need_their_architecture(pictures, capsys):
    name = "test_vit.r160_in1k"
    model = scrambled(timm.create_model(name))
    tensors = model.state_dict()
    torch.save(tensors, "plain.pth")
    safetensors.torch.save_file(tensors, "plain.safetensors")
    nested = {f"module.{key}": value for key, value in tensors.items()}
    torch.save({"model": nested, "epoch": 3, "format": 1}, "nested.pt")
    expected = model.forward_head(model.forward_features(noise(160)), pre_logits=True)
    for file in ("plain.pth", "plain.safetensors", "nested.pt"):
        assert_features(find(file, name), noise(160), expected)
        assert "as in model.name=" in error_of(capsys, "embed", f"weights={file}")

    typed = [*SHORT, f"data.root={pictures}", "model.init=plain.pth", "train.stop_at_step=0"]
    loaded = backbone_of(last_checkpoint(simclr.train(*typed, f"model.name={name}"))["model"])
    assert all(torch.equal(value, tensors[key]) for key, value in loaded.items())
    cut = simclr.train(*typed, f"model.name={name}", "model.depth=2")
    assert torch.equal(simclr.load(cut).model.blocks[-1].mlp.fc1.bias, model.blocks[1].mlp.fc1.bias)
    for other, cause in {"model.depth=7": "6 blocks", "model.patch_size=8": "only in part"}.items():
        assert cause in error_of(capsys, "train", *typed, f"model.name={name}", other)
    torch.save({"left": tensors, "right": tensors}, "both.pth")
    said = error_of(capsys, "embed", "weights=both.pth", f"model.name={name}")
    assert "both left. and right." in said
    torch.save({"model": tensors, "more": argparse.ArgumentTypeError()}, "pickled.pth")
    assert "holds more than tensors" in error_of(capsys, "embed", "weights=pickled.pth")


@pytest.mark.parametrize(
    ("wanted", "beside"),
    [
        ("state_dict/backbone.", "state_dict/backbone_momentum."),
        ("state_dict/module.base_encoder.", "state_dict/module.momentum_encoder."),
        ("teacher/backbone.", "student/module.backbone."),
    ],
)
def test_other_trainers_checkpoints_give_their_backbone(wanted, beside, capsys):
    model = scrambled(timm.create_model("test_vit", num_classes=0))
    stored = {"epoch": 7}
    for place, factor in ((beside, 2), (wanted, 1)):
        part, prefix = place.split("/")
        tensors = {name: value * factor for name, value in model.state_dict().items()}
        if part == "teacher":  # DINOv2 keeps its blocks in chunks.
            tensors = {name.replace("blocks.", "blocks.0."): tensors[name] for name in tensors}
        tensors["head.3.weight"] = torch.ones(4, 4)
        stored.setdefault(part, {}).update({prefix + name: tensors[name] for name in tensors})
        stored[part]["projection_head.0.weight"] = torch.ones(4, 4)
    torch.save(stored, "last.ckpt")
    assert_features(find("last.ckpt", "test_vit"), noise(160), model(noise(160)))
    assert "Taking the backbone from the tensors under" in capsys.readouterr().out


def test_the_makers_own_dinov2_file_loads():
    arguments = {"depth": 1, "embed_dim": 12, "img_size": 28}
    model = scrambled(timm.create_model("vit_small_patch14_dinov2", **arguments))
    torch.save(model.state_dict() | {"mask_token": torch.zeros(1, 12)}, "dinov2.pth")
    config = ModelConfig("vit_small_patch14_dinov2", depth=1, width=12)
    weights = share_weights("weights", "dinov2.pth", config, HostChannel())
    assert_features(weights, noise(28), model(noise(28)))


def saved_as_timm_publishes(architecture, tag, tensors, arguments):
    """timm's hub has such folders, whose config.json names the weights but holds no notes."""
    Path("published").mkdir()
    safetensors.torch.save_file(tensors, "published/model.safetensors")
    recorded = timm.models.get_pretrained_cfg(f"{architecture}.{tag}").to_dict(remove_source=True)
    recorded.pop("notes", None)
    description = {
        "architecture": architecture,
        "model_args": arguments,
        "pretrained_cfg": recorded,
    }
    Path("published/config.json").write_text(json.dumps(description))
    return find("published")


@pytest.mark.parametrize(("tag", "activation"), [("openai", "quick_gelu"), ("laion2b", "gelu")])
@torch.no_grad()
def test_timms_clip_gives_its_makers_features(tag, activation):
    theirs = tiny_transformer("CLIPVisionModel", intermediate_size=128, hidden_act=activation)
    renamed = {
        "vision_model.": "",
        "embeddings.patch_embedding": "patch_embed.proj",
        "pre_layrnorm": "norm_pre",
        "post_layernorm": "norm",
        "encoder.layers": "blocks",
        "layer_norm": "norm",
        "self_attn.out_proj": "attn.proj",
    }
    tensors = dict(theirs.state_dict())
    for old, new in renamed.items():
        tensors = {name.replace(old, new): value for name, value in tensors.items()}
    tensors["cls_token"] = tensors.pop("embeddings.class_embedding")[None, None]
    tensors["pos_embed"] = tensors.pop("embeddings.position_embedding.weight")[None]
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("self_attn.q_proj", "attn.qkv")] = torch.cat(parts)
    arguments = {"img_size": 32, "patch_size": 8, "depth": 2, "embed_dim": 32, "num_heads": 2}
    weights = saved_as_timm_publishes("vit_base_patch16_clip_224", tag, tensors, arguments)
    assert_features(weights, noise(32), theirs(noise(32)).pooler_output)


@torch.no_grad()
def test_timms_dinov3_gives_its_makers_features():
    theirs = tiny_transformer("DINOv3ViTModel", num_register_tokens=4)
    theirs.save_pretrained("saved")
    converted = find("saved")
    arguments = converted.spec.arguments | {"img_size": 32}
    del arguments["global_pool"]
    architecture = converted.spec.architecture
    weights = saved_as_timm_publishes(architecture, "lvd1689m", converted.tensors, arguments)
    assert_features(weights, noise(32), theirs(noise(32)).pooler_output)


@pytest.mark.parametrize(
    "keys",
    [{}, {"do_rescale": False}, {"do_center_crop": False, "size": {"height": 32, "width": 32}}],
)
def test_a_transformers_folder_keeps_its_processor_also_through_an_export(keys):
    transformers = module("transformers")
    model = tiny_transformer("Dinov2Model")
    model.save_pretrained("saved")
    sizes = {"size": {"shortest_edge": 39}, "crop_size": {"height": 32, "width": 32}}
    described = {"image_processor_type": "BitImageProcessor", "resample": 3, **sizes, **keys}
    described |= {"image_mean": [0.4] * 3, "image_std": [0.3 if not keys else 60] * 3}
    Path("saved/preprocessor_config.json").write_text(
        json.dumps({"do_center_crop": True} | described)
    )
    generator = np.random.default_rng(0)
    images = [generator.integers(0, 256, (50, n, 3), np.uint8) for n in range(45, 60, 3)]
    processor = transformers.AutoImageProcessor.from_pretrained("saved", backend="pil")
    expected = class_tokens(model, processor(images, return_tensors="pt").pixel_values)
    assert main(["export", "weights=saved", "format=transformers", "onnx=false"]) == 0
    for name in ("saved", "exported"):
        np.testing.assert_allclose(simclr.load(name).embed(images), expected, rtol=0, atol=1e-4)


def test_sizes_that_the_patch_does_not_divide_and_tagged_names_are_refused(unbroken, capsys):
    for command in ("eval", "embed", "compare"):
        said = error_of(capsys, command, f"weights={unbroken}", "model.image_size=30")
        assert said.endswith("Use 24 or 32.")
    said = error_of(capsys, "train", f"model.init={unbroken}", "model.image_size=30")
    assert said.endswith("Use 24 or 32.")
    said = error_of(capsys, "train", "recipe=folder", "model.name=vit_small_patch16_224.dino")
    assert "Type model.init=vit_small_patch16_224.dino" in said
    assert "model.init=facebook/dinov2-small" in error_of(capsys, "train", "recipe=adapt")
    assert not Path("runs").exists()


def test_a_mistyped_path_is_not_looked_up_on_the_hub(monkeypatch, capsys):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    Path("runs").mkdir()
    for location in ("runs/typo", "models/typo.pth"):
        assert "must be a run" in error_of(capsys, "embed", f"weights={location}")


def test_a_slow_download_is_no_hang(unbroken, pictures, monkeypatch):
    def download(_repository, file, revision):
        time.sleep(3 if file == "config.json" else 0)
        raise OSError("The hub has answered at last")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(simclr.Error, match="answered at last"):
        simclr.evaluate("weights=owner/model", "device=cpu", "launch.timeout=2")
