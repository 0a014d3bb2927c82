defaults:
  - predict_schema
  - _self_
