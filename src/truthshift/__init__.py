"""See how context moves a language model's sense of truth, and steer it.

These parameters mean the same in every function that has them:

- `lm`: a `LanguageModel` from `load`. Where the signature allows it, also a model's hub name or directory.
- `claims`, `questions`, `log`: a file, a hub data set as `OWNER/NAME[:CONFIG[:SPLIT]]`, a built-in name such as
  `example`, a DataFrame, a Dataset or a list of dicts.
- `out`, where it is optional: a run directory for the tables and report.html. Repeating the call resumes the run. With
  None, the result is only returned.
- `seed`: the seed of every random choice.
- `progress`: whether to show progress bars. None shows them in a terminal or a notebook.

Invalid input raises `InputError`. Warnings go to the logger `truthshift`.
"""

from importlib import import_module
from typing import Any

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported at its first use, since importing torch takes seconds.
_get_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("harness")  # needs an extra


def __getattr__(name: str) -> Any:
    return import_module("importlib.metadata").version(__name__) if name == "__version__" else _get_attribute(name)
