"""A file of settings that notices which of them nobody has read, so that none is ignored by mistake."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from nn.pretrained.folder import read_json

_REQUIRED: Any = object()


class Settings:
    def __init__(self, path: Path, ignored: Iterable[str] = ()) -> None:
        self.path, self.values = path, read_json(path)
        self._ignored = set(ignored)
        self._known = set(self._ignored)

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        """A null counts as absent."""
        self._known.add(name)
        value = None if name in self._ignored else self.values.get(name)
        if value is None and default is _REQUIRED:
            raise ValueError(f"{self.path} lacks the setting {name!r}")
        return default if value is None else value

    def one_of(self, name: str, supported: Collection[Any], default: Any = _REQUIRED) -> Any:
        if (value := self.get(name, default)) not in list(supported):
            raise ValueError(
                f"{self.path} has {name}={value!r}, which is not supported; it must be "
                + " or ".join(map(repr, supported))
            )
        return value

    def require(self, **values: Any) -> None:
        """Each of these settings is absent, or has the one value that is implemented."""
        for name, value in values.items():
            self.one_of(name, [value], value)

    def allow(self, names: str) -> None:
        """These settings, with spaces between them, change no result."""
        self._known.update(names.split())

    def check_all_known(self) -> None:
        unread = (
            name for name, value in self.values.items() if name not in self._known and value is not None
        )
        if unknown := sorted(name for name in unread if not name.startswith("_")):
            raise ValueError(
                f"{self.path} has settings that are not known here, and may change the result: {', '.join(unknown)}. "
                f"If they do not, pass ignore_settings={unknown}"
            )
