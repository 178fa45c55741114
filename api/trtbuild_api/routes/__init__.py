"""One module for each group of routes."""

MODULES = (
    "inference",
    "predict",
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
