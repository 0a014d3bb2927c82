# @package _global_
# Continues pretrained weights on your images, gently. The default when model.init is set.
# Expected result, measured: see docs/results.md.
recipe: adapt
augment: # mild, since colour often tells the classes of a narrow collection apart
  min_crop_area: 0.4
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
  sees_patches: true
  warmup: 0.1
  lr_scale: 40
loss:
  temperature: 0.2
  backbone_share: 0.2
optim:
  lr: 5e-5
  warmup: 0.15
  weight_decay: 0.05
  clip_grad_norm: 1
train:
  batch_size: 48
  epochs: auto
  readout_keeps_own: true
eval:
  max_images: 2000
