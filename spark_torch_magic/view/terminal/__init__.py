"""A small terminal emulator, which turns a rank's bytes into styled lines.

Runs in the kernel, on a view's thread. Imports nothing else of ours.
"""
