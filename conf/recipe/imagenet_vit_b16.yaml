# @package _global_
# ViT-B/16 on ImageNet, after Chen, Xie and He, "An Empirical Study of Training Self-Supervised
# Vision Transformers" (2021).
# Expected result: 73.9% linear top-1. That is a published figure, not measured here.
recipe: imagenet_vit_b16
augment:
  min_crop_area: 0.08
  keep_aspect: true
  flip_p: 0.5
  jitter_p: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grey_p: 0.2
  blur_p: 0.5
  min_blur_sigma: 0.1
  max_blur_sigma: 2.0
model:
  name: vit_base_patch16_224
  image_size: 224
  freeze_patch_embedding: true
projector:
  hidden_layers: 2
  hidden_dim: 4096
  output_dim: 256
loss:
  temperature: 0.1
optim:
  name: adamw
  lr: 3.2e-3
  weight_decay: 0.1
  warmup: 0.13333333333333333 # 40 of 300 epochs
train:
  batch_size: 4096
  epochs: 300
eval:
  crop_fraction: 0.875
