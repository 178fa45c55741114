"""Loaded engines, and the requests that run on them."""
