"""Check that this install has what a feature needs, and otherwise name the install that does."""

from importlib.util import find_spec

from trtbuild.core.errors import InputError


def is_full_install() -> bool:
    """`pip install ./runtime` leaves out the builder, the evaluation and the libraries of the store."""
    return find_spec("trtbuild.builder") is not None


def require_full_install(purpose: str, otherwise: str = "") -> None:
    if not is_full_install():
        raise InputError(
            f"{purpose} needs the full install, and this one only runs bundles. "
            f"In trtbuild's repository, run `pip install .`{otherwise and f', or {otherwise}'}."
        )


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise InputError(f"{purpose} needs {', '.join(missing)}. Run: pip install 'trtbuild[{extra}]'")
