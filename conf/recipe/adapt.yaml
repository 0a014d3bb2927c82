# @package _global_
recipe: adapt
augment:
  min_crop_area: 0.3
  brightness: 0.2
  contrast: 0.2
  saturation: 0.2
  hue: 0.05
  grey_p: 0
  blur_p: 0
model:
  trained_blocks: auto
projector:
  hidden_layers: 1
  hidden_dim: 1024
  warmup: 0.1
  lr_scale: 5
loss:
  temperature: 0.2
optim:
  lr: 2e-4
  warmup: 0.2
  weight_decay: 0.05
  clip_grad_norm: 1
train:
  batch_size: 48
  epochs: auto
eval:
  max_images: 2000
