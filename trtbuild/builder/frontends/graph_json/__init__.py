"""Networks described as JSON, with weights from a state dict."""
