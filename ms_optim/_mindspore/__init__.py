"""Every use of a private MindSpore name, one module per subject.

Any release of MindSpore may move or drop such a name. So a module here finds it with `lookup` when
the feature is used, never at import, and has a test of the behaviour that it relies on. Only
`aclnn` is bound at import, since graph code needs its operators as constants.
"""

import pkgutil
import warnings
from typing import Any


def lookup(*paths: str, without: str) -> Any:
    """The object at the first of `paths` that exists, or None and a warning.

    Args:
        paths: Each as "module:attribute", where different releases keep the same thing.
        without: What is lost if there is none, as a clause: "old graphs are not freed".
    """
    for path in paths:
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            continue
    warn_of_missing(paths[0].replace(":", "."), without)
    return None


def warn_of_missing(name: str, without: str) -> None:
    """Say what is lost. For what `lookup` cannot reach, such as an attribute of an instance."""
    import mindspore

    warnings.warn(f"MindSpore {mindspore.__version__} has no {name}, so {without}", stacklevel=3)
