"""`kill -9` the server at random moments of building: `python -m benchmarks.kills`."""

from tests.support.kills import kills

if __name__ == "__main__":
    print(kills())
