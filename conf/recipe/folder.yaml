# @package _global_
# Your own pictures, from scratch. The default when data.root is set.
# A new run fits the model, the views, the batch, the learning rate and the length to its images:
# see docs/training.md. The values below are those for large photos.
# Expected result, measured only for train.minutes=10 on one core of a Zen 5: kNN accuracy of 0.88
# on EuroSAT, and 0.91 on blood cells.
recipe: folder
model:
  name: vit_small_patch16_224
  freeze_patch_embedding: true
  structured_start: true
  patch_drop: 0.5
optim:
  name: muon
  lr: 3e-4
  clip_grad_norm: 1
train:
  batch_size: 384
  epochs: 300
