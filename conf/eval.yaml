defaults:
  - eval_schema
  - protocol: knn
  - preset: null
  - _self_
