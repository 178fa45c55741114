"""Looking at a model, a bundle or a machine: what `inspect`, `bench` and `doctor` report."""
