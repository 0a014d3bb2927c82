# @package _global_
# CIFAR-10 at 32 px, for one GPU. Without data.root, it is downloaded.
# Expected result: none measured. It is cifar10_cpu with a larger ViT, batch and schedule.
recipe: cifar10
data:
  builtin: cifar10
augment:
  min_crop_area: 0.2
  blur_p: 0
views:
  large: 4
model:
  name: vit_tiny_patch16_224
  image_size: 32
  patch_size: 4
  freeze_patch_embedding: true
  structured_start: true
  patch_drop: 0.75
projector:
  hidden_dim: 2048
loss:
  temperature: 0.2
optim:
  name: muon
  lr: 1e-3
  clip_grad_norm: 1
train:
  batch_size: 384
  epochs: 250
