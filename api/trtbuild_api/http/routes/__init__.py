"""One module for each group of routes. The app serves the `router` of those listed here, in this order."""

SERVING = ("inference", "predict", "video", "engines", "probes", "page")
BUILDING = ("builds", "stored", "exports", "names", "evaluations", "maintenance")
"""These need the store. A server of named bundles has `no_building` in their place."""
UNCHECKED = ("page", "no_building")
"""These take any query, which links to a page often carry, and read no body."""
