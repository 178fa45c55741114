"""Many clients, each with its own image, while their engine's name is rebuilt: `python -m benchmarks.soak`."""

from tests.support.soak import soak

if __name__ == "__main__":
    print(soak())
