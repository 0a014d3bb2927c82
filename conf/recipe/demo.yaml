# @package _global_
# A tiny ViT on 3,000 bundled satellite tiles: one or two minutes on a CPU.
# Expected result, measured: kNN accuracy of 0.76. Colour statistics give 0.67, and raw pixels 0.40.
recipe: demo
data:
  builtin: eurosat
augment: # the pictures are small, and colour tells them apart
  min_crop_area: 0.5
  saturation: 0
  hue: 0
  grey_p: 0
  blur_p: 0
views:
  large: 4
model:
  name: vit_tiny_patch16_224
  image_size: 28
  patch_size: 4
  depth: 3
  width: 96
  heads: 3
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
  batch_size: 48
  epochs: 6
eval:
  every: 100
checkpoint:
  every: 100
