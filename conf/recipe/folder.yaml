# @package _global_
# Your own pictures: ViT-S/16 at 224 px. The default when data.root is set.
# Expected result: none measured. It is imagenet_vit_b16_fast with ViT-S, a batch that small
# collections can fill, and the learning rate scaled to match (2e-4 per 256 images).
recipe: folder
model:
  name: vit_small_patch16_224
  freeze_patch_embedding: true
  patch_drop: 0.5
optim:
  name: muon
  lr: 3e-4
  clip_grad_norm: 1
train:
  batch_size: 384
  epochs: 300
