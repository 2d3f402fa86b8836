import gc
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from spark_torch_magic.cell.syntax import parse_cell
from spark_torch_magic.errors import LaunchError
from spark_torch_magic.runtime.system.parsing import parse_or_empty


def refusal(source):
    with pytest.raises(LaunchError) as caught:
        parse_cell(source, "Cell In[5]")
    return str(caught.value)


@pytest.mark.parametrize(
    "source",
    [
        "x = '''\n%time f()\n!ls\nf?\n'''",
        "x = (a\n%b\n!= c)",
        "x = a \\\n%b",
        "get_ipython().system('ls')  # why?",
        "async def f():\r\n    await g()\r\n",
    ],
)
def test_plain_python_is_accepted(source):
    assert parse_cell(f"# the magic\n{source}", "Cell In[5]").body[0].lineno == 2


@pytest.mark.parametrize(
    ("source", "line", "expected"),
    [
        ("%time f()", 2, "%time is an IPython magic"),
        ("for i in r:\n    %time f()", 3, "%time is an IPython magic"),
        ("t = %timeit -o f()", 2, "%timeit is an IPython magic"),
        ("%%time\nf()", 2, "above %%torch_distribute"),
        ("%%bash\necho it's", 2, "%%bash is an IPython cell magic"),
        ("x = 1\r\n!nvidia-smi\r\n", 3, "subprocess.run"),
        ("a, b = !ls", 2, "subprocess.run"),
        ("torch.nn??", 2, "help("),
        ("?torch", 2, "help("),
        ("pip install torch", 2, "another cell"),
        ("x = 1\nawait f()", 3, "asyncio.run"),
        ("async with a: pass", 2, "asyncio.run"),
        ("def f():\n    await g()", 3, "SyntaxError"),
        ("x = 1\nreturn x", 3, "'return' outside function"),
        ("if x:\npass", 3, "IndentationError"),
        ("x = '''\n%time\n'''\n1 +", 5, "SyntaxError"),
        ("x = (a\n%b)\n1 +", 4, "SyntaxError"),
        ("x = a \\\n%b c", 3, "SyntaxError"),
        ("1 + # why?", 2, "SyntaxError"),
        ("x = 1\ny = '\0'", 3, "NUL"),
    ],
)
def test_refusals_name_the_line(source, line, expected):
    message = refusal(f"# the magic\n{source}")
    assert message.startswith(f"Cell In[5], line {line}")
    assert expected in message


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("if x:\n\tfiles = !ls", ["    files = !ls", "            ^"]),
        ("é = 1; return", ["    é = 1; return", "           ^"]),
        ("模 = 1; return", ["    模 = 1; return", "            ^"]),
    ],
)
def test_the_caret_is_under_the_fault(source, shown):
    assert refusal(source).split("\n")[1:3] == shown


@pytest.mark.parametrize("source", ["", "# the magic\n\n  # nothing\n"])
def test_an_empty_cell_is_refused(source):
    assert "no code" in refusal(source)


def test_a_cell_too_deep_for_python_is_refused():
    assert refusal("x = " + "-" * 100_000 + "1").startswith("Cell In[5]")


def test_no_warnings_reach_the_notebook():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        parse_cell("x is 1\ny = '\\d'", "Cell In[5]")
        refusal("y = '\\d'\n!ls")
    assert not caught


@pytest.mark.parametrize("parse", [parse_or_empty, lambda source: parse_cell(source, "Cell")])
def test_threads_may_parse_at_once(parse):
    def let_others_run(*_):  # As a finalizer may, during a collection.
        time.sleep(0.0001)

    def parse_at(depth):
        return parse_at(depth - 1) if depth else len(parse("x = f(g(1), [2, 3])\n" * 300).body)

    filters = list(warnings.filters)
    gc.callbacks.append(let_others_run)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(parse_at, range(20))) == {300}
    finally:
        gc.callbacks.remove(let_others_run)
    assert (warnings.filters, gc.isenabled()) == (filters, True)
