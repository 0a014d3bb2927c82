# @package _global_
# The linear evaluation that goes with the published recipe: a head trained on augmented images.
preset: published
augment:
  min_crop_area: 0.08
  keep_aspect: true
  jitter_p: 0
  grey_p: 0
  blur_p: 0
optim:
  name: momentum # timm's name for SGD with momentum 0.9, without Nesterov's variant
  lr: 0.04
  weight_decay: 0
  warmup: 0
train:
  batch_size: 1024
  epochs: 100
