"""Is an engine right? Verification, and scores on labelled images."""
