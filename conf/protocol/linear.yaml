# @package _global_
# Logistic regression on features that are computed once.
protocol: linear
