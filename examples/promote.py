"""Build a new version, score it against the live one, and promote it if it is no worse.

It needs only trtbuild-client. The server and the key come from TRTBUILD_URL and TRTBUILD_API_KEY.

    python examples/promote.py best.pt val/ --check street.jpg --option max_batch=8
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from trtbuild_client import Build, Client, ClientError, NotFoundError, Score


def score(client: Client, ref: str, dataset: Path) -> Score:
    found = client.evaluate(ref, dataset, strict=True).score
    if found is None or found.skipped:
        sys.exit(f"error: {ref} was not scored on every image: {found and found.skipped}")
    print(f"{ref}: {found.metric} is {found.value:.4f} on {found.device}")
    return found


def is_no_worse(client: Client, build: Build, name: str, dataset: Path) -> bool:
    new, old = score(client, build.engine_ids[0], dataset), score(client, name, dataset)
    if (new.metric, new.device == "cpu") != (old.metric, old.device == "cpu"):
        sys.exit("error: The scores have different metrics or devices, so they cannot be compared.")
    return new.value >= old.value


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
    if live and not is_no_worse(client, build, name, dataset):
        print(f"Kept {name} at {live}: the new build is worse")
        return False
    if live:
        client.protect(name)  # so that it refuses a model with other classes
    client.move(name, build, protected=True)
    print(f"Promoted {build.id} to {name}")
    if check is None or finds_something(client, name, check):
        return True
    if live:
        print(f"Rolled {name} back to {client.rollback(name).build_id}")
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
