"""What the tests share: real kernels, places, Spark clusters and a browser, and a few stand-ins."""
