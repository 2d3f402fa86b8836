"""What `--detach` adds to a launch and to a cell on kept ranks, and how long attaching takes."""

import time

from harness import main, show, take_turns, target
from launch import MAGIC, STEP, reruns, warmed

# isort: split
from helpers.kernels import Kernel


def launch(stack, folder, rounds):
    kernel = warmed(stack, folder)
    samples = take_turns(
        rounds,
        plain=lambda: reruns(kernel, f"{MAGIC}\n{STEP}"),
        detached=lambda: reruns(kernel, f"{MAGIC} --detach\n{STEP}"),
    )
    median = show("A local rerun of one DDP step", samples)
    target("seconds more than a plain one", median["detached"] - median["plain"], at_most=1)


def kept(stack, folder, rounds):
    kernel = warmed(stack, folder)
    cells = {"kept": f"{MAGIC} --on kept\npass", "detached": f"{MAGIC} --on detached --detach\npass"}
    stack.callback(kernel.run, "%torch_ranks stop --all")
    for cell in cells.values():
        kernel.run(cell)
    samples = take_turns(rounds, **{name: lambda cell=cell: reruns(kernel, cell) for name, cell in cells.items()})
    show("An empty cell on kept ranks", samples)


def attach(stack, folder, rounds):
    kernel = warmed(stack, folder)
    kernel.run(f"""
        {MAGIC} --detach --background --name long --job job
        import time
        for step in range(500_000):
            print(f"step {{step}} of rank {{rank}}, loss {{1 / (step + 1):.6f}}")
        time.sleep(3600)
    """)
    stack.callback(kernel.run, "%torch_cancel --all")
    while kernel.value("job.logs().count(chr(10))") < 1_000_000:
        time.sleep(1)

    def to_the_panel():
        with Kernel(folder, load=False) as new:
            new.run("%config TorchDistribute.warm_on_load = False\n%load_ext spark_torch_magic")
            start, reply = time.perf_counter(), new.start("%torch_attach long", in_browser=True)
            new.until(lambda: reply.done)
            returned = time.perf_counter() - start
            new.until(lambda: "step 499999 of" in str(reply.widgets))
            return [(returned, time.perf_counter() - start)]

    runs = take_turns(2 * rounds, run=to_the_panel)["run"]
    samples = dict(zip(("the cell returns", "the panel has the last line"), zip(*runs, strict=True), strict=True))
    median = show("The first %torch_attach of a new kernel, to a job with 1,000,000 lines", samples)
    target("seconds to the panel", median["the panel has the last line"], at_most=1)


if __name__ == "__main__":
    main(__doc__, [launch, kept, attach])
