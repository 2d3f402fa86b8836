"""How soon output, failures and cancels take effect in each place, and what `report` costs."""

import time

from harness import main, show, take_turns, target

# isort: split
from helpers.places import open_place
from helpers.sparks import ConnectServer
from helpers.support import assert_gone

GRACE = 1
# Output on screen, and the time past the grace period for every process to be gone.
TARGETS = {
    "local": (0.3, 1),
    "spark-cluster": (0.3, 5),
    "connect-direct": (0.3, 6),
    "connect-spark": (2, 6),
    "connect-none": (None, 6),
}
STAMP = "open(f'{HERE}/stamp', 'w').write(str(time.time()))"


def measure(place, rounds):
    kernel = place.kernel

    def since_stamp():
        return time.time() - float((kernel.folder / "stamp").read_text())

    def output():
        reply = kernel.start(f"%%torch_distribute\ntime.sleep(1)\nif rank: {STAMP}; print('now')\ntime.sleep(2)")
        kernel.until_printed(reply, "now")
        seconds = since_stamp()
        kernel.finish(reply)
        return seconds

    def failure():
        cell = f"%%torch_distribute\ndist.barrier()\nif rank: {STAMP}; 1 / 0\ndist.barrier()"
        kernel.fail(cell, "RankError")
        return since_stamp()

    def cancel(body):
        place.reset()
        reply = kernel.start(f"%%torch_distribute --grace {GRACE}\n{body}")
        pids = place.pids("rank0", "rank1")
        time.sleep(0.5)
        start = time.time()
        kernel.interrupt()
        assert_gone(pids, 60)
        seconds = time.time() - start
        kernel.finish(reply)
        place.assert_idle()
        return seconds

    place.reset()
    contenders = {
        "failure": failure,
        "cancel": lambda: cancel("check_in(f'rank{rank}'); time.sleep(600)"),
        "cancel_resisted": lambda: cancel("resist(f'rank{rank}')"),
    }
    samples = take_turns(rounds, **contenders, **({"output": output} if place.is_live else {}))
    show(f"{place.name}, grace {GRACE} s", samples)
    on_screen, margin = TARGETS[place.name]
    if on_screen:
        target("slowest output", max(samples["output"]), at_most=on_screen)
    target("slowest failure", max(samples["failure"]), at_most=2)
    target("slowest resisted cancel", max(samples["cancel_resisted"]), at_most=GRACE + margin)


def local(stack, folder, rounds):
    place = stack.enter_context(open_place("local", folder))
    measure(place, rounds)
    samples = {}
    for name, value in {"number": "0.5", "tensor": "torch.tensor(0.5, requires_grad=True)"}.items():
        place.kernel.run(f"""
            %%torch_distribute --gather cost
            value, start = {value}, time.perf_counter()
            for step in range(200_000): report(step=step, loss=value)
            cost = (time.perf_counter() - start) / 200_000 * 1e6
        """)
        samples[name] = place.kernel.value("cost")
    target("microseconds a call", max(show("report", samples, "µs").values()), at_most=20)


def classic(stack, folder, rounds):
    measure(stack.enter_context(open_place("spark-cluster", folder)), rounds)


def connect(stack, folder, rounds):
    server = stack.enter_context(ConnectServer(folder))
    for link in ("direct", "spark", "none"):
        with open_place(f"connect-{link}", folder, server) as place:
            measure(place, rounds)


if __name__ == "__main__":
    main(__doc__, [local, classic, connect])
