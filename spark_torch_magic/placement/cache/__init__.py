"""The kernel's cache by content, and the files that draw on it. May import what `placement` may."""
