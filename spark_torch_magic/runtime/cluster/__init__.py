"""What runs in a Spark task, and the links from there to the kernel and to the other tasks."""
