"""A Griffe extension that shows the package's functions as users call them."""

import inspect
import re
from typing import Any

import griffe

import calibrax_fn

DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
SHARED_ENTRY = re.compile(r"^    (\w+(?:, \w+)+):(.*(?:\n {8}.*)*)", re.MULTILINE)


class Docstrings(griffe.Extension):
    """Fence bare doctests, and give each name in `a, b: ...` its own entry."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = SHARED_ENTRY.sub(one_for_each_name, obj.docstring.value)
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", text)

    def on_module_members(self, *, mod: griffe.Module, **_: Any) -> None:
        """Griffe unwraps a loss, and its twin, down to a formula that has other arguments."""
        for name in calibrax_fn.__all__ if mod.path == "calibrax_fn" else ():
            public = getattr(calibrax_fn, name)
            if name.endswith(("_loss", "_from_similarity")):
                listed = map(described, inspect.signature(public).parameters.values())
                function = griffe.Function(name, parameters=griffe.Parameters(*listed))
                text = inspect.getdoc(public)
                function.docstring = griffe.Docstring(text, parent=function, parser="google")
                self.on_instance(obj=function)
                mod.set_member(name, function)


def described(parameter: inspect.Parameter) -> griffe.Parameter:
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    kind = griffe.ParameterKind[parameter.kind.name.lower()]
    return griffe.Parameter(parameter.name, kind=kind, default=default)


def one_for_each_name(entry: re.Match[str]) -> str:
    return "\n".join(f"    {name}:{entry[2]}" for name in entry[1].split(", "))
