"""One module for each group of routes."""

MODULES = (
    "inference",
    "predict",
    "video",
    "builds",
    "schema",
    "engines",
    "names",
    "evaluations",
    "maintenance",
    "workers",
    "probes",
    "page",
)
"""The modules here whose `router` the app serves, in this order."""
