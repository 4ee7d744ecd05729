"""`ag` and `storage` are short names, which a file of the user's can shadow. Importing this says so."""

import importlib.util
from pathlib import Path

for _name in ("ag", "storage"):
    _found = importlib.util.find_spec(_name)
    if (
        _found is not None
        and Path(_found.origin or "").resolve() != Path(__file__).resolve().parents[1] / _name / "__init__.py"
    ):
        _where = _found.origin or next(iter(_found.submodule_search_locations or ()), "another place")
        raise ImportError(
            f"threadgrad needs its own package {_name!r}, but {_where} shadows it; rename or move that"
        )
