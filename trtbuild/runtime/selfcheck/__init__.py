"""The check that a bundle passes before it serves on a GPU, and the comparisons that verification shares."""
