defaults:
  - compare_schema
  - _self_
