# @package _global_
# Trains the whole backbone, gently, from the linear probe.
protocol: finetune
augment: # Only what suits any images: a flip would change the meaning of a spectrogram.
  min_crop_area: 0.7
  flip_p: 0
  jitter_p: 0
  grey_p: 0
  blur_p: 0
optim:
  lr: 5e-5
  weight_decay: 0.05
  clip_grad_norm: 1
train:
  batch_size: 32
  epochs: 10
