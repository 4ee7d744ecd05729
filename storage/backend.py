"""What `nn` and the importer use beyond the public interface."""

from storage.types import Column, PackedKeys, Record

__all__ = ["Column", "PackedKeys", "Record"]
