"""Bytes in and out: the formats of files, and the places where they lie."""
