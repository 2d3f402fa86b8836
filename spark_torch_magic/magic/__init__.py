"""The magics and their options."""
