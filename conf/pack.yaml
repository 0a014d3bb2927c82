defaults:
  - pack_schema
  - _self_
