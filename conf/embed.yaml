defaults:
  - embed_schema
  - _self_
