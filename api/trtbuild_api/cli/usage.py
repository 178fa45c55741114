"""A command's usage: `--help` in two columns, and what to write in place of Ultralytics' arguments.

Typer's own table has five columns, which leave 18 of a terminal's 80 for the description.
"""

import os
from typing import Any

from typer.core import TyperCommand

from trtbuild.core.aliases import in_place_of

_FLAG_COLUMNS = 24
# What a flag takes, where it does not say so itself. Any other takes a number.
_VALUES = {
    "SIZE": ("size", "min_size", "max_size"),
    "DIR": ("output", "images", "data_dir"),
    "FILE": ("weights", "image", "plot"),
    "PATH": ("calibration",),
    "NAME": ("name", "family", "split", "flavor", "target", "device", "precision"),
    "LIST": ("names", "classes", "inputs", "outputs", "shapes"),
    "R,G,B": ("mean", "std"),
    "SECONDS": ("reconnect",),
    "RxC": ("patches",),
    "ADDRESS": ("host",),
    "URL": ("url",),
}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = [each for each in self.get_params(ctx) if each.param_type_name == "option"]
        flags = {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}
        known, words = [flag.lstrip("-").replace("-", "_") for flag in flags], iter(args)
        for word in words:
            name, equals, _ = word.partition("=")
            if word == "--":
                break
            if name in flags:
                if not equals and not flags[name].is_flag:
                    next(words, None)  # its value
            elif name.startswith("--") or (equals and not os.path.lexists(word)):  # `yolo` takes name=value
                ours = f"--{name.lstrip('-').replace('_', '-')}"
                if advice := f"Use {ours}." if ours in flags else _advice(name, known):
                    ctx.fail(f"No such option: {name}. {advice}")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.get_params(ctx) if each.param_type_name == "argument")
        return ["[OPTIONS]", *map(_term, arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            heading = getattr(parameter, "rich_help_panel", None) or usual
            sections.setdefault(heading, []).append((_term(parameter), _description(parameter)))
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows, col_max=_FLAG_COLUMNS)


def _advice(name: str, known: list[str]) -> str:
    if name.lstrip("-") in ("model", "source"):
        return "Give it with no name, where the usage line shows it."
    return in_place_of(name, known, as_flag=True)


def _term(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper())
    flags = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    if parameter.is_flag:
        return flags
    value = next((value for value, names in _VALUES.items() if parameter.name in names), "N")
    return f"{flags} {parameter.metavar or value}"


def _description(parameter: Any) -> str:
    default = parameter.show_default
    if default is True:
        default = None if parameter.default is False else parameter.default
    sentences = [parameter.help or ""]
    if parameter.envvar:
        sentences.append(f"Also set by {parameter.envvar}.")
    if default is not None and default is not False:
        sentences.append(f"Default: {str(default).lower() if default is True else default}.")
    return " ".join(sentences)
