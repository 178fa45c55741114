"""Blocks, heads and topologies, by family."""
