"""A real ipykernel, driven through jupyter_client."""

import ast
import contextlib
import os
import queue
import re
import signal
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass, field

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from helpers.support import marked_processes, runtime_processes, wait_until

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Reply:
    """What one cell has produced so far."""

    id: str
    text: str = ""
    stderr: str = ""  # Apart from `text`, since a JVM's log lines land here at any time.
    displays: list = field(default_factory=list)
    error: str = ""  # The exception's class.
    message: str = ""
    traceback: str = ""
    comm_times: list = field(default_factory=list)
    widgets: dict = field(default_factory=dict)  # The last state of each, by comm id.
    count: int = 0
    done: bool = False

    @property
    def plain(self):
        return _COLOUR.sub("", self.text)


class Kernel:
    def __init__(self, folder, env=None, python=sys.executable, prefix=(), load=True):
        self.folder = folder
        self.marker = uuid.uuid4().hex
        self.temp = folder / ".tmp"
        self.temp.mkdir(exist_ok=True)
        self.manager = KernelManager(transport="ipc", ip=f"/tmp/stm-test-{self.marker}")
        argv = [*prefix, str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python")
        variables = {
            "STM_TEST_MARKER": self.marker,
            "TMPDIR": str(self.temp),
            "SPARK_TORCH_MAGIC_HOME": str(folder / ".home"),
            "IPYTHONDIR": str(folder / ".ipython"),
        }
        # With this set, ipykernel does not capture descriptors, as it does for users.
        inherited = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        self.manager.start_kernel(cwd=str(folder), env={**inherited, **variables, **(env or {})})
        self._connect()
        if load:
            self.run("%load_ext spark_torch_magic")

    def _connect(self):
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        self._replies = {}
        self.pid = self.value("__import__('os').getpid()")

    def start(self, code, in_browser=False):
        code = textwrap.dedent(code).lstrip("\n")
        reply = Reply(self.client.execute(code, allow_stdin=in_browser, stop_on_error=False))
        self._replies[reply.id] = reply
        return reply

    def until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"timed out; so far: {list(self._replies.values())[-1]}"
            try:
                self._take(self.client.get_iopub_msg(timeout=0.02))
            except queue.Empty:
                assert self.manager.is_alive(), f"the kernel has ended with {self.manager.provisioner.process}"

    def until_printed(self, reply, text, times=1):
        self.until(lambda: reply.done or reply.text.count(text) >= times)
        assert reply.text.count(text) >= times, reply

    def finish(self, reply):
        self.until(lambda: reply.done)
        return reply

    def run(self, code):
        reply = self.finish(self.start(code))
        assert not reply.error, f"{reply.text}\n{reply.stderr}\n{reply.traceback}"
        return reply

    def fail(self, code, error):
        reply = self.finish(self.start(code))
        assert reply.error == error, f"{reply.text}\n{reply.stderr}\n{reply.traceback}"
        return reply

    def value(self, expression):
        """Evaluate a literal in the kernel. It returns on the shell channel, which no output can enter."""
        request = self.client.execute("", silent=True, user_expressions={"value": f"repr(({expression}))"})
        self._replies[request] = Reply(request)
        self.finish(self._replies[request])  # Left unread, the other channel would fill up and drop messages.
        while (reply := self.client.get_shell_msg(timeout=180))["parent_header"]["msg_id"] != request:
            pass  # The replies to cells, which are followed on the other channel.
        answer = reply["content"]["user_expressions"]["value"]
        assert answer["status"] == "ok", _COLOUR.sub("", "\n".join(answer["traceback"]))
        return ast.literal_eval(ast.literal_eval(answer["data"]["text/plain"]))

    def click(self, reply, description):
        """Press a button of the cell's widgets, as a browser would."""
        (button,) = (key for key, state in reply.widgets.items() if state.get("description") == description)
        content = {"comm_id": button, "data": {"method": "custom", "content": {"event": "click"}}}
        self.client.shell_channel.send(self.client.session.msg("comm_msg", content))

    def prompt(self, reply):
        """Wait for the cell to ask for a line, and return its question. None if it ends instead."""
        asked = []

        def has_asked():
            with contextlib.suppress(queue.Empty):
                asked.append(self.client.get_stdin_msg(timeout=0)["content"]["prompt"])
            return asked or reply.done

        self.until(has_asked)
        return asked[0] if asked else None

    def converse(self, reply, *lines):
        """Type a line at each prompt, and wait for the cell's end. Returns the prompts."""
        prompts = []
        for line in lines:
            prompts.append(self.prompt(reply))
            assert prompts[-1] is not None, f"no prompt for {line!r}: {reply}"
            self.client.input(line)
        assert self.prompt(reply) is None, reply
        return prompts

    def completions(self, code, cursor=None):
        request = self.client.complete(code, cursor)
        while (reply := self.client.get_shell_msg(timeout=180))["parent_header"]["msg_id"] != request:
            pass
        return reply["content"]["matches"]

    def restart(self, *, kill=False, load=True):
        """Restart it as Jupyter does, which interrupts it first. With `kill`, its process group gets SIGKILL."""
        if kill:
            os.killpg(self.pid, signal.SIGKILL)
        self.client.stop_channels()
        self.manager.restart_kernel(now=kill)
        self._connect()
        return self.run("%load_ext spark_torch_magic") if load else None

    def interrupt(self):
        self.manager.interrupt_kernel()

    def _take(self, message):
        reply = self._replies.get(message["parent_header"].get("msg_id"))
        kind, content = message["msg_type"], message["content"]
        if reply is None:
            return
        if kind == "stream" and content["name"] == "stderr":
            reply.stderr += content["text"]
        elif kind == "stream":
            reply.text += content["text"]
        elif kind in ("display_data", "update_display_data", "execute_result"):
            reply.displays.append(content["data"])
        elif kind == "error":
            reply.error, reply.message = content["ename"], content["evalue"]
            reply.traceback = _COLOUR.sub("", "\n".join(content["traceback"]))
        elif kind.startswith("comm_"):
            reply.comm_times.append(message["header"]["date"].timestamp())
            reply.widgets.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
        elif kind == "execute_input":
            reply.count = content["execution_count"]
        elif kind == "status":
            reply.done = content["execution_state"] == "idle"

    def assert_no_job_is_left(self, seconds=10, marker=None):
        wait_until(lambda: not runtime_processes(marker or self.marker), seconds, "the end of the job's processes")
        wait_until(
            lambda: not list(self.temp.glob("spark_torch_magic-*")),
            seconds,
            "the removal of the job's folder",
        )

    def close(self):
        if "COVERAGE_PROCESS_CONFIG" in os.environ and self.manager.is_alive():  # A kernel may not get to its atexit.
            self.client.execute("__import__('coverage').Coverage.current().save()", reply=True, timeout=30)
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=not self.manager.is_alive())
        try:
            wait_until(lambda: not marked_processes(self.marker), 30, "the end of all the kernel's processes")
        finally:
            for process in marked_processes(self.marker):
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
