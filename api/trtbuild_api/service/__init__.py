"""The store, jobs and inference, with no transport in them."""
