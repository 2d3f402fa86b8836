"""Reruns with real data: an unchanged GiB, its first send to Spark, and many small tensors."""

from harness import main, show, take_turns, target, timed
from launch import FULL_JVM, MAGIC, reruns, warmed

# isort: split
from helpers.sparks import classic_kernel

SET_UP = """
import concurrent.futures, os, socket, ssl, subprocess, sys, tempfile, time, torch, xxhash
from spark_torch_magic.placement.spark.certificate import make_keys
big = torch.rand(1 << 28)
data = memoryview(big.numpy()).cast("B")

def hash_once():
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(xxhash.xxh3_128_digest, (data[at : at + (4 << 20)] for at in range(0, len(data), 4 << 20))))

RECEIVER = '''
import socket, ssl, sys, tempfile
(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("both.pem")
print((server := socket.create_server(("127.0.0.1", 0))).getsockname()[1], flush=True)
with context.wrap_socket(server.accept()[0], server_side=True) as line, tempfile.TemporaryFile() as file:
    left, source = 1 << 30, line.makefile("rb", 1 << 20)
    while left: left -= file.write(source.read(1 << 20))
    line.sendall(b".")
'''
def copy_over_tls():
    keys = make_keys()
    with open("both.pem", "wb") as file: file.write(keys.certificate + keys.private)
    (context := ssl.create_default_context(cadata=keys.certificate.decode())).check_hostname = False
    with subprocess.Popen([sys.executable, "-c", RECEIVER], stdout=subprocess.PIPE) as receiver:
        port, start = int(receiver.stdout.readline()), time.perf_counter()
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port))) as line:
            line.sendall(data); line.recv(1)
        return time.perf_counter() - start
"""
USE = f"{MAGIC}\nbig[0]"


def unchanged(kernel, title, rounds):
    kernel.run(SET_UP)
    reruns(kernel, USE, 3)
    samples = take_turns(
        rounds,
        empty=lambda: reruns(kernel, f"{MAGIC}\npass", 5),
        unchanged=lambda: reruns(kernel, USE, 5),
        one_element=lambda: [kernel.run("big[12345] += 1") and reruns(kernel, USE, 1)[0] for _ in range(5)],
        hashing=lambda: [timed(kernel, "hash_once()") - timed(kernel, "pass") for _ in range(5)],
    )
    median = show(f"{title}: a rerun with a variable of 1 GiB", samples)
    target("hashes more than an empty rerun", (median["unchanged"] - median["empty"]) / median["hashing"], at_most=1.5)
    target("with one element changed, times unchanged", median["one_element"] / median["unchanged"], at_most=1.2)


def local(stack, folder, rounds):
    unchanged(warmed(stack, folder), "Local", rounds)


def spark(stack, folder, rounds):
    kernel = stack.enter_context(classic_kernel(folder, "local[2]", FULL_JVM))
    unchanged(kernel, "Spark on local[2]", rounds)
    kernel.run("%config TorchDistribute.max_cache_bytes = 1_500_000_000")
    samples = take_turns(
        rounds,
        ours=lambda: kernel.run("big += 1") and timed(kernel, USE),
        plain_copy=lambda: kernel.value("copy_over_tls()"),
    )
    median = show("The first send of 1 GiB to Spark", samples)
    target("times a plain copy over TLS to a file", median["ours"] / median["plain_copy"], at_most=2)


def small_tensors(stack, folder, rounds):
    kernel = warmed(stack, folder)
    kernel.run("import torch; few, many = ([torch.rand(16) for _ in range(n)] for n in (50_000, 500_000))")
    samples = take_turns(
        rounds,
        ours=lambda: timed(kernel, f"{MAGIC}\nfew[0]"),
        ten_times=lambda: timed(kernel, f"{MAGIC}\nmany[0]"),
        save_and_load=lambda: timed(kernel, "torch.save(few, 'few.pt'); torch.load('few.pt', weights_only=False);"),
    )
    median = show("50,000 small tensors, to two ranks", samples)
    target("times torch.save and torch.load", median["ours"] / median["save_and_load"], at_most=1)
    target("times the time at 10 times the tensors", median["ten_times"] / median["ours"], at_most=11)


if __name__ == "__main__":
    main(__doc__, [local, spark, small_tensors])
