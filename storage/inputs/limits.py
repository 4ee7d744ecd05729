"""What a file may declare. Each limit is checked before the memory or time is spent."""

MIB = 1 << 20

# This limits all that is not the tensors' data: a pickle, a safetensors header or a shard index.
DESCRIPTION_BYTES = 64 * MIB
PICKLE_INSTRUCTIONS = 4_000_000
CONTAINERS = 1_000_000  # Lists, dictionaries, sets and objects count.
NESTING = 100
# A few shared containers can spell out any number of names.
NAMES = 1_000_000
NAME_BYTES = 64 * MIB
KEY_LENGTH = 4096
DIMENSIONS = 32
NPY_HEADER_BYTES = 4096
LINE_BYTES = 4 * MIB  # It also limits a key, and a row of delimited text.
MEMBERS = 10_000  # This limits the files of an archive that is streamed.
TAR_HEADER_BYTES = MIB
# Strides can repeat elements, so a file's tensors may have this many bytes more than it stores.
EXPANSION_BYTES = 256 * MIB
# A compressed archive may unpack to this many times its size, plus EXPANSION_BYTES.
COMPRESSION_RATIO = 4
