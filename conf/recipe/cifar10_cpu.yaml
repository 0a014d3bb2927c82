# @package _global_
# CIFAR-10 in ten to fifteen minutes on two CPU cores. Without data.root, it is downloaded.
# Expected result, measured: kNN accuracy from 0.28 to 0.55.
recipe: cifar10_cpu
data:
  builtin: cifar10
augment:
  min_crop_area: 0.3
  blur_p: 0
model:
  name: vit_tiny_patch16_224
  image_size: 32
  patch_size: 8
  depth: 4
  width: 128
  heads: 4
  freeze_patch_embedding: true
projector:
  hidden_dim: 512
  output_dim: 128
loss:
  temperature: 0.1
optim:
  name: muon
  lr: 1e-2
  warmup: 0.03
  weight_decay: 0.05
  clip_grad_norm: 1
train:
  batch_size: 128
  epochs: 3
eval:
  every: 400
  crop_fraction: 1
checkpoint:
  every: 200
