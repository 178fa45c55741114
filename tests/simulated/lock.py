"""One lock for the device's bookkeeping. Nobody holds it while waiting or working, so threads interleave.

There is only one because the garbage collector may call the driver at any point, which rules out an order of locks.
"""

import threading
from contextlib import contextmanager

LOCK = threading.RLock()


@contextmanager
def unlocked():
    """However often this thread holds the lock, as `Condition.wait` does it."""
    held = LOCK._release_save()
    try:
        yield
    finally:
        LOCK._acquire_restore(held)
