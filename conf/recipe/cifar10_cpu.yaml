# @package _global_
# CIFAR-10 in ten to twenty minutes on two CPU cores. Without data.root, it is downloaded.
# Expected result, measured: kNN accuracy from 0.35 to 0.60, or 0.63 with all references.
recipe: cifar10_cpu
data:
  builtin: cifar10
augment:
  min_crop_area: 0.3
  blur_p: 0
views:
  large: 4
model:
  name: vit_tiny_patch16_224
  image_size: 32
  patch_size: 4
  depth: 3
  width: 128
  heads: 4
  freeze_patch_embedding: true
  structured_start: true
  patch_drop: 0.75
projector:
  hidden_layers: 1
  hidden_dim: 512
  output_dim: 128
loss:
  temperature: 0.1
optim:
  name: muon
  lr: 5e-3
  warmup: 0.03
  weight_decay: 0.05
  clip_grad_norm: 1
train:
  batch_size: 32
  epochs: 2
