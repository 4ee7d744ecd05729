"""Word-vector files: GloVe, word2vec, CSV, Parquet, and arrays from NumPy or safetensors."""

from storage.vectors.exporting import export_vectors
from storage.vectors.formats import FORMATS
from storage.vectors.importing import ImportReport, import_vectors

__all__ = ["FORMATS", "ImportReport", "export_vectors", "import_vectors"]
