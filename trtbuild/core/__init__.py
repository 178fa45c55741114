"""What every other layer shares: errors, bundles, images, tasks and results. It imports nothing else of ours."""
