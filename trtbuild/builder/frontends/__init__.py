"""The sources: from whatever the user has to something that can be built."""
