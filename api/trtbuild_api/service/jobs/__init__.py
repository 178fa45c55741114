"""Builds and evaluations, from upload to stored result."""
