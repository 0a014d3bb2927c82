defaults:
  - neighbours_schema
  - _self_
