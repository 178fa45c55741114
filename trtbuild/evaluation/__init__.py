"""Accuracy on labelled images: datasets, the COCO evaluator, and the plot."""
