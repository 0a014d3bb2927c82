defaults:
  - classify_schema
  - _self_
