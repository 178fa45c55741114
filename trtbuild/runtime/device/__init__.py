"""The GPU: its memory, streams and images."""
