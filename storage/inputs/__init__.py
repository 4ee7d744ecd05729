"""Readers of users' files, one for each format. Vectors, checkpoints and the examples share them.

`magic` names a file by its first bytes, and `unpacking` opens what is compressed or archived. `text` turns bytes
into text, which `delimited` splits into cells. `npy` and `safetensors` list named arrays as lazy `tensors`.
"""
