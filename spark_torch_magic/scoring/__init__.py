"""`predict`: the kernel's side of scoring a DataFrame. May import `job` and all below it."""
