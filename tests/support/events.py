"""A build's server-sent events."""

import json
import re


def parse_events(text):
    """Each event's kind and its JSON, in order."""
    return [(kind, json.loads(data)) for kind, data in re.findall(r"event: (\w+)\ndata: (.*)\n\n", text)]
