"""What each op means, in torch. They stand apart from the records, so that a build need not import torch."""
