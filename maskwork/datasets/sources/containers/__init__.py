"""Containers only list: each gives names, raw cells and a way to the bytes. None of them decides on a label."""
