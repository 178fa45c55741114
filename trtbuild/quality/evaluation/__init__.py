"""Accuracy on labelled pictures: datasets, the COCO evaluator, and the plot."""
