# Training's keys, so that the pairs are those that training would see, and `out`.
defaults:
  - inspect_schema
  - recipe: demo
  - _self_
