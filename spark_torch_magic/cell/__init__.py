"""From a cell, a function or a file to a `Task`."""
