# @package _global_
# Trains the whole backbone. The values are common ones, and have not been tuned.
protocol: finetune
augment:
  min_crop_area: 0.35
  jitter_p: 0
  grey_p: 0
  blur_p: 0
optim:
  lr: 1e-3
  weight_decay: 0.05
  clip_grad_norm: 1
train:
  batch_size: 96
  epochs: 30
