"""Names a file's format by the bytes that it starts with, or a zip archive's by a file that it always holds."""

import re
from collections.abc import Iterable

HEAD_BYTES = 4096  # No pattern looks further.
# For each format, a pattern for the start of the file, and what a reader that cannot take it says.
_FORMATS = {
    "gzip": (rb"\x1f\x8b\x08", "compressed with gzip; unpack it first"),
    "bzip2": (rb"BZh[1-9]1AY&SY", "compressed with bzip2; unpack it first"),
    "xz": (rb"\xfd7zXZ\0", "compressed with xz; unpack it first"),
    "zstd": (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard; unpack it first"),
    "lz4": (rb"\x04\x22\x4d\x18", "compressed with LZ4; unpack it first"),
    "7z": (rb"7z\xbc\xaf\x27\x1c", "a 7-Zip archive; unpack it first"),
    "rar": (rb"Rar!\x1a\x07", "a RAR archive; unpack it first"),
    "zip": (rb"PK\x03\x04|PK\x05\x06", "a zip archive inside a pipe or another file; unpack it first"),
    "tar": (rb"(?s)(?=.{0,156}\0).{257}ustar[\0 ]", "a tar archive; unpack it first"),
    "npy": (rb"\x93NUMPY", "a NumPy array"),
    # No text has three zero bytes here, and the length of every header under a terabyte does.
    "safetensors": (rb"(?s).{5}\0\0\0\s*\{", "a safetensors file"),
    # The fifth byte starts a Thrift record. PAR1 alone is also a gene.
    "parquet": (rb"PAR1\x15", "a Parquet file"),
    "torch": (
        rb"(?s)L119547037146038801333356L|.{0,14}\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
        "a PyTorch checkpoint, which nn.read_checkpoint opens",
    ),
    "pickle": (rb"\x80[\x02-\x05]", "a plain pickle, which only the library that wrote it can load"),
    "fasttext": (
        rb"\xba\x16\x4f\x2f",
        "a fastText model, not a word2vec .bin; its vectors are in its .vec file",
    ),
    "lfs": (rb"version https://git-lfs", "a Git LFS pointer; `git lfs pull` fetches the file itself"),
    "hdf5": (rb"\x89HDF", "an HDF5 file, which h5py reads"),
    "matlab": (rb"MATLAB \d\.\d MAT", "a MATLAB file, which scipy.io.loadmat reads"),
    "mtx": (rb"%%MatrixMarket", "a Matrix Market file, which scipy.io.mmread reads"),
    "arrow": (rb"ARROW1\0|FEA1\0", "an Arrow or Feather file, which pyarrow reads"),
    "sqlite": (rb"SQLite format 3\0", "an SQLite database, which sqlite3 reads"),
    "gguf": (rb"GGUF[\x01-\x03]\0", "a GGUF model; use the checkpoint that it was made from"),
    "tflite": (rb"(?s)...\0TFL3", "a TensorFlow Lite model; use the checkpoint that it was made from"),
    "onnx": (rb"(?s)\x08.\x12\x07pytorch", "an ONNX model, whose initializers onnx reads"),
    "r": (rb"(RDX[23]\n)?X\n\0\0\0[\x02\x03]", "an R data file; write it with write.csv"),
    "pdf": (rb"%PDF-", "a PDF file; extract its text first"),
    "office": (rb"\xd0\xcf\x11\xe0", "a spreadsheet or an Office document; save it as CSV or plain text"),
    "utf-32": (rb"\xff\xfe\0\0|\0\0\xfe\xff", "text"),
    "utf-16": (rb"\xff\xfe|\xfe\xff", "text"),
    "utf-8-sig": (rb"\xef\xbb\xbf", "text"),
    "json": (rb'\s*(\[\s*)?\{\s*"|\s*\[\s*\[\s*[-\d"]', "JSON; convert it to CSV, as with pandas.read_json"),
    "html": (rb"(?i)\s*<(\?xml|!doctype|html)", "XML or a web page; download the raw file"),
    "arff": (rb"(?i)(\s*+%.*+\n)*+\s*@relation ", "ARFF; convert it to CSV, as with scipy.io.arff"),
}
BYTE_ORDER_MARKS = ("utf-32", "utf-16", "utf-8-sig")  # Python's codecs of these names drop the mark.
MARKUP = ("json", "html", "arff")  # These are text, but not delimited text.
_ZIP_MEMBERS = {
    "data.pkl": _FORMATS["torch"][1],
    "[Content_Types].xml": _FORMATS["office"][1],
    "workbook.xml": _FORMATS["office"][1],
    "content.xml": _FORMATS["office"][1],
    "format.npy": "a SciPy sparse matrix, which scipy.sparse.load_npz reads",
    "model.weights.h5": "a Keras model; in Keras, save its weights with numpy.savez",
}


def format_of(head: bytes) -> str | None:
    return next((name for name, (start, _) in _FORMATS.items() if re.match(start, head[:HEAD_BYTES])), None)


def describe(format: str) -> str:
    return _FORMATS[format][1]


def describe_zip(members: Iterable[str]) -> str | None:
    """None for an archive that is only a folder of files."""
    names = {member.rpartition("/")[2] for member in members}
    return next((what for name, what in _ZIP_MEMBERS.items() if name in names), None)
