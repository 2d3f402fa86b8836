"""All that runs on a node, in a folder for each kind of process and for what they share.

It travels to executors as a zip, so it imports nothing from above, and needs only cloudpickle, which goes along.
"""
