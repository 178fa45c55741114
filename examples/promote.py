"""Build a new version, score it against the live one, and promote it if it passes the gate.

It needs only trtbuild-client. The server and the key come from TRTBUILD_URL and TRTBUILD_API_KEY.

    python examples/promote.py best.pt val/ --check street.jpg --option max_batch=8
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from trtbuild_client import Build, Client, ClientError, Gate, NotFoundError


def passes_gate(client: Client, build: Build, name: str, dataset: Path) -> bool:
    client.protect(name)  # so that it refuses other classes or thresholds
    if client.get_name(name).gate is None:
        client.set_gate(name, Gate())
    score = client.evaluate(build.engine_ids[0], dataset, against=name).score
    assert score and score.comparison
    print(f"{score.metric} is {score.value:.4f}, and {score.comparison.baseline:.4f} for {name}")
    move = client.move(name, build, dry_run=True)
    for reason in [*move.failures, *(change.message for change in move.changes)]:
        print(reason)
    return not move.refused


def finds_something(client: Client, name: str, image: Path) -> bool:
    try:
        return len(client.predict(name, [image])[0]) > 0
    except (ClientError, OSError) as error:
        print(f"The check failed: {error}")
        return False


def release(client: Client, build: Build, name: str, dataset: Path, check: Path | None) -> bool:
    try:
        live = client.get_name(name).build_id
    except NotFoundError:
        live = None
    if live and not passes_gate(client, build, name, dataset):
        print(f"Kept {name} at {live}")
        return False
    client.move(name, build, protected=True, expected_build_id=live or "none")
    print(f"Promoted {build.id} to {name}")
    if check is None or finds_something(client, name, check):
        return True
    if live:  # by force, since the earlier build may score lower
        earlier = client.rollback(name, expected_build_id=build.id, force=True)
        print(f"Rolled {name} back to {earlier.build_id}")
    return False


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("weights", type=Path)
    parser.add_argument("dataset", type=Path, help="a folder or a zip of labelled images")
    parser.add_argument("--name", default="live")
    parser.add_argument("--option", action="append", default=[], metavar="NAME=VALUE", help="a build option")
    parser.add_argument("--check", type=Path, help="roll back if the name then finds nothing in this image")
    parser.add_argument("--keep", type=int, help="then prune the whole store down to this many builds")
    arguments = parser.parse_args()
    options: dict[str, Any] = dict(option.partition("=")[::2] for option in arguments.option)
    try:
        with Client() as client:
            build = client.build(arguments.weights, tags=["candidate"], **options)
            is_live = release(client, build, arguments.name, arguments.dataset, arguments.check)
            if arguments.keep is not None:
                print(f"Pruned {len(client.prune(keep=arguments.keep).build_ids)} builds")
    except (ClientError, OSError) as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if is_live else 3)


if __name__ == "__main__":
    main()
