# @package _global_
# Weighted nearest neighbours.
protocol: knn
