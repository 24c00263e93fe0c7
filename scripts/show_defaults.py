"""An extension for the API reference, which shows a default as 16384 and not by a private name."""

from typing import Any

import griffe


class ShowDefaults(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        for parameter in func.parameters:
            if isinstance(default := parameter.default, griffe.ExprName) and default.name.isupper():
                parameter.default = func.modules_collection[default.canonical_path].value
