"""What `resumable` costs: a save's pause and memory, and each iteration between saves."""

import os

import psutil
from harness import main, show, take_turns, target

# isort: split
from helpers.kernels import Kernel
from helpers.places import Place, open_place
from helpers.s3 import S3Server

GIB = 1 << 30
BIG_MODEL = """
%%torch_distribute -n 2 --checkpoint-dir {url} --gather pause,extra,set_up
import resource
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
with torch.device("meta"):
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range({layers})))
fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,))).to_empty(device="cpu")
for each in model.parameters():
    each.data.to_local().uniform_()
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
set_up, before = 0, peak()
if {is_ours}:
    # The loop is left by an error, once its one save is complete, so that it does not save again at its end.
    try:
        for iteration in resumable(range(2), model=model, every=1):
            if iteration:
                pause = time.perf_counter() - began
                while any(each.name == "checkpoint" for each in __import__("threading").enumerate()):
                    time.sleep(0.1)
                raise EOFError
            set_up, before = peak() - before, peak()
            dist.barrier(); began = time.perf_counter()
    except EOFError:
        pass
else:
    __import__("s3fs").S3FileSystem.read_timeout = 600  # The server is slow to join a large file's blocks.
    dist.barrier(); began = time.perf_counter()
    dcp.save(model.state_dict(), checkpoint_id="{url}/theirs")
    pause = time.perf_counter() - began
extra = peak() - before
"""
ITERATIONS = """
%%torch_distribute -n 2 --checkpoint-dir {folder} --out speeds {options}
model = DDP(nn.Linear(4, 1)); optimizer = torch.optim.SGD(model.parameters(), 0.1)
work = torch.rand(16, 16)
def time_iterations(iterations):
    # Each iteration is timed from its start to the next one's, and is 5 ms of work.
    starts = []
    for _ in iterations:
        starts.append(now := time.perf_counter())
        optimizer.step()
        while time.perf_counter() < now + 0.005:
            work.mm(work)
    return (len(starts) - 41) / (starts[-1] - starts[40])  # A loop's first iterations cost more, once.
speeds = time_iterations(range(1000)), time_iterations(resumable(range(1000), model=model, optimizer=optimizer))
"""


def saving(stack, folder, rounds):
    s3 = stack.enter_context(S3Server())
    place = Place("local", kernel := stack.enter_context(Kernel(folder, s3.env)))
    place.reset()
    process, extras, kernel_growth = psutil.Process(kernel.pid), [], []

    def pause(is_ours, layers=32):
        url, sizes = s3.new_bucket(), [process.memory_info().rss]
        reply = kernel.start(BIG_MODEL.format(url=url, layers=layers, is_ours=is_ours))
        kernel.until(lambda: sizes.append(process.memory_info().rss) or reply.done, 1800)
        assert not reply.error, reply.traceback
        assert s3.files.du(url) > layers * GIB / 16
        s3.files.rm(url, recursive=True)
        if is_ours and layers == 32:
            extras.append(max(kernel.value("extra")) / GIB)
            print(f"  Before any save, S3's driver takes {max(kernel.value('set_up')) >> 20} MiB on a rank.")
            kernel_growth.append((max(sizes) - sizes[0]) >> 20)
        return max(kernel.value("pause"))

    pause(True, layers=1)  # Loads the kernel's S3 driver.
    medians = show(
        "The pause to save 2 GiB to S3", take_turns(rounds, resumable=lambda: pause(True), dcp=lambda: pause(False))
    )
    target("resumable's pause beside a blocking dcp.save", medians["resumable"] / medians["dcp"], at_most=0.1)
    target("a rank's extra memory, in its own parts", max(extras), at_most=1.2)
    target("the kernel's extra memory, in MiB", max(kernel_growth), at_most=20)


def iterations(stack, folder, rounds):
    place = stack.enter_context(open_place("local", folder))
    place.reset()

    def share(options):
        place.kernel.run(ITERATIONS.format(folder=os.urandom(4).hex(), options=options))
        return 100 * place.kernel.value("speeds[1] / speeds[0]")

    samples = take_turns(2 * rounds, plain=lambda: share(""), with_minimize=lambda: share("--minimize loss"))
    target("resumable, in % of the bare loop", show("Turns of 5 ms", samples, "%")["plain"], at_least=99)


if __name__ == "__main__":
    main(__doc__, [saving, iterations])
