"""What is in the file: blobs, segments, the index and the directory."""
