# @package _global_
# The published recipe of imagenet_vit_b16, with ViT-S/16.
# Expected result: none measured here.
defaults:
  - imagenet_vit_b16
  - _self_
recipe: imagenet_vit_s16
model:
  name: vit_small_patch16_224
