"""PyTorch models, through torch's exporter. Only `files` imports without the `models` extra."""
