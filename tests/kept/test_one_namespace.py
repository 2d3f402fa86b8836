"""The notebook and its kept ranks feel like one namespace."""

import re

import pytest
from helpers.kept import MODELS, training


def sent(reply):
    return set(re.findall(r"\[job\] Sent: (.*)", reply.text + "[job] Sent: ")[0].split(", ")) - {""}


def test_a_name_is_sent_again_only_after_the_notebook_has_bound_or_changed_it(kept):
    kernel = kept.kernel
    kernel.run("import numpy; step = 0; config = {'lr': [1]}; table = numpy.zeros(3); weights = torch.zeros(2)")
    read = "seen = step, config['lr'][0], table.tolist()[0], weights.tolist()[0]"
    write = "step += 1; config['lr'][0] += 1; table += 1; weights += 1"
    assert sent(kept.run(write)) == {"step", "config", "table", "weights"}
    assert sent(kept.run(read, "--out seen")) == set()
    assert kernel.value("seen") == (1, 2, 1, 1)
    for change, name, seen in [
        ("step = 0", "step", (0, 2, 1, 1)),  # The very same object.
        ("config['lr'][0] = 7", "config", (0, 7, 1, 1)),
        ("table[:1][0] = 8", "table", (0, 7, 8, 1)),
        ("weights.numpy()[0] = 9", "weights", (0, 7, 8, 9)),  # Which torch's version counter misses.
    ]:
        kernel.run(change)
        assert (sent(kept.run(read, "--out seen")), kernel.value("seen")) == ({name}, seen)
    kept.run("step = 5")
    kernel.fail("1 / 0\nstep = 0", "ZeroDivisionError")
    kernel.run("if not config: step = 0")
    assert kept.each("step") == [5, 5]
    assert kept.each("step", "--in step") == [0, 0]


def test_what_the_ranks_bind_outdates_the_notebooks_older_value_but_only_if_they_do(kept):
    kernel = kept.kernel
    kernel.run("mine = missed = sly = gone = 'notebook'; items = ['notebook']")
    kept.fail("mine = items = 'ranks'; globals()['sly'] = 'ranks'; del gone\n1 / 0\nmissed = 'ranks'", "RankError")
    assert kept.each("mine, missed, sly, gone")[0] == ("ranks", "notebook", "ranks", "notebook")
    kernel.run("items.append('later')")
    assert kept.each("items")[0] == ["notebook", "later"]


def test_functions_and_classes_on_the_ranks_see_new_values(kept):
    kernel = kept.kernel
    kernel.run("""
        SCALE = SHIFT = 1
        class Net:
            def forward(self): return SHIFT
        net = Net()
    """)
    kept.run("class Own:\n    def get(self): return SCALE\nown = Own(); net.trained = True")
    kernel.run("SCALE, SHIFT = 2, 3")
    assert sent(kept.run("pass")) == set()
    assert kept.each("own.get(), net.forward()")[0] == (2, 3)
    kernel.run("Net.forward = lambda self: 'patched'")
    assert kept.each("net.forward(), net.trained")[0] == ("patched", True)
    kept.run("", "--out own,net")
    kernel.run("own.note = 'edited'; SCALE = 4")
    assert kernel.value("type(net) is Net")
    assert kept.each("own.note, own.get(), type(own) is Own")[0] == ("edited", 4, True)


def test_variables_that_are_sent_in_different_cells_still_share_their_parts(kept):
    kernel = kept.kernel
    kernel.run("""
        model = nn.Linear(1, 1, bias=False); model.weight.data.zero_()
        optimizer = torch.optim.SGD(model.parameters(), 1); log = []; holder = {"log": log}
    """)
    kept.run("model = DDP(model); log.append(1)")
    step = "optimizer.zero_grad(); model(torch.ones(1)).backward(); optimizer.step()"
    kept.run(step)
    kernel.run("optimizer.param_groups[0]['lr'] = 10")
    kept.run(step, "--out model")
    assert kernel.value("model.weight.item()") == -11
    kernel.run("optimizer = torch.optim.SGD(model.parameters(), 100)")
    kept.run(step)
    assert kept.each("model.module.weight.item(), holder['log'] is log, log") == [(-111, True, [1])] * 2


def test_out_copies_and_neither_it_nor_using_the_copy_replaces_the_live_model(kept):
    kernel = kept.kernel
    kept.run("model = DDP(nn.Linear(1, 1)); optimizer = torch.optim.SGD(model.parameters(), 1); sizes = rank")
    kernel.run(f"%%torch_distribute --on {kept.label} --out model --gather sizes")
    assert kernel.value("type(model).__name__, model(torch.ones(1)).numel(), sizes") == ("Linear", 1, [0, 1])
    kernel.run("model.eval()")
    reply = kept.run("seen = type(model) is DDP, model.module.training, sizes", "--gather seen")
    assert (sent(reply), kernel.value("seen")) == ({"model's eval mode"}, [(True, False, 0), (True, False, 1)])
    kernel.run("model.weight.data.fill_(3); model(torch.ones(1)).backward()")
    assert (kept.each("model.module.weight.item()"), kept.notices) == ([3, 3], [])
    kept.run("ddp, model = model, model.module; scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)")
    kernel.run("model = nn.Linear(2, 1)")
    assert kept.each("model.in_features") == [2, 2]
    assert "still held by their `optimizer`, `ddp`" in kept.notices[0]
    kernel.run("optimizer = torch.optim.SGD(model.parameters(), 1)")
    kept.run("optimizer; model = nn.Linear(3, 1)")
    assert "still held by their `scheduler`" in kept.notices[0]
    kernel.run("optimizer = torch.optim.SGD(model.parameters(), 1)")
    kept.run("optimizer")
    assert "the ranks have another `model`" in kept.notices[0]


@pytest.mark.parametrize("kind", MODELS)
def test_a_change_to_one_part_leaves_the_ranks_the_rest(kept, kind):
    kernel = kept.kernel
    kept.run(training(kind).replace("0.001", "0.001, momentum=0.9") + "step()", "--out model,optimizer")
    kept.run("step(); wrapper = model; trained = net[0].weight.sum().item()")
    kernel.run("model[2].bias.data.fill_(5); model[1].eval(); optimizer.param_groups[0]['lr'] = 0")
    reply = kept.run("model, optimizer; step()")
    assert sent(reply) == {"model's 2.bias", "model's eval mode", "optimizer's lr"}
    seen = "model is wrapper, net[0].weight.sum().item() == trained, net[0].training, net[1].training, steps"
    assert kept.each(seen) == [(True, True, True, False, 3)] * 2
    kept.run("", "--out model")
    assert kernel.value("model[2].bias.tolist()") == [5, 5]


def test_loading_the_first_weights_again_is_a_change_and_holders_see_a_change_in_place(kept):
    kernel = kept.kernel
    kernel.run(
        "model = nn.Linear(1, 1); first = {k: v.clone() for k, v in model.state_dict().items()}; config = {'a': 1}"
    )
    kept.run("model.bias.data += 1; holder = [config]")
    kernel.run("model.load_state_dict(first); config['a'] = 2")
    assert kept.each("bool(model.bias == first['bias']), config is holder[0], holder") == [(True, True, [{"a": 2}])] * 2


def test_a_tutorials_destroy_process_group_leaves_the_models_working(kept):
    kept.run(training("ddp") + "step()\nif rank: dist.destroy_process_group()")
    kept.fail("step(lambda: 1 / rank); dist.destroy_process_group()", "RankError")
    kept.run("dist.init_process_group('gloo'); step(); dist.destroy_process_group()")
    assert len(set(kept.each("step() or net[0].weight.sum().item()"))) == 1


def test_queued_cells_run_in_order_and_count_on_each_other(kept):
    kernel = kept.kernel
    kernel.run("trail = ['notebook']; late = 'notebook'")
    wait = "while not os.path.exists(f'{HERE}/go.pids'): time.sleep(0.01)"
    kept.run(f"{wait}\ntrail.append(1); made = 'first'", "--background")
    kept.run("trail.append(made)", "--background")
    kept.run("trail.append(late)", "--background")
    kernel.run("third = job; third.cancel(); third.wait()")
    kept.run("trail.append('never')", "--background")
    kernel.run("fourth = job; fourth.cancel(); fourth.wait()")
    reply = kept.start("trail.append(late)", "--out trail")
    kernel.until_printed(reply, "queued behind job")
    (kernel.folder / "go.pids").touch()
    assert not kernel.finish(reply).error
    assert kernel.value("trail") == ["notebook", 1, "first", "notebook"]


def test_a_queued_cell_is_refused_if_what_it_counted_on_never_came(kept):
    kernel = kept.kernel
    kernel.run("value = 1")
    kept.run("value")
    kernel.run("value = 2")
    kept.run("check_in(f'rank{rank}'); time.sleep(600)", "--background")
    kernel.run("blocker = job")
    kept.run("value", "--background")
    kernel.run("sender = job")
    kept.run("seen = value", "--background --out seen")
    kept.place.pids("rank0", "rank1")
    kernel.run("sender.cancel(); sender.wait(); blocker.cancel()")
    assert "was to give the ranks `value`" in kernel.fail("job.result()", "LaunchError").message
    assert kept.each("value") == [2, 2]


def test_a_variable_that_fails_to_load_keeps_the_ranks_and_is_sent_again(kept):
    kept.run("mine = 1")
    kept.kernel.run("class Bad:\n    def __reduce__(self): return int, ('x',)\nbad = Bad(); good = 2")
    assert "are kept" in kept.fail("bad, good", "LaunchError").message
    assert kept.each("mine, good") == [(1, 2)] * 2


def test_the_notebooks_process_is_followed_from_cell_to_cell_or_a_notice_says_so(kept):
    kernel = kept.kernel
    (kernel.folder / "edited.py").write_text("VALUE = 1\n")
    (kernel.folder / "added").mkdir()
    (kernel.folder / "added" / "late_comer.py").write_text("VALUE = 2\n")
    kept.run("import edited, sys as Path; torch.set_default_dtype(torch.float64); device = 'mine'")
    kernel.run("torch.set_printoptions(precision=1); sys.path.append(f'{HERE}/added'); os.chdir('added')")
    try:
        seen = "str(torch.tensor(0.26)), __import__('late_comer').VALUE, os.getcwd()[-5:], Path.__name__, device"
        assert kept.each(seen)[0] == ("tensor(0.3)", 2, "added", "sys", "mine")
    finally:
        kernel.run("torch.set_printoptions(precision=4); sys.path.pop(); os.chdir(HERE); os.environ['LATE'] = '1'")
    (kernel.folder / "edited.py").write_text("VALUE = 3\n")
    got = kept.each("str(torch.tensor(0.26)), str(torch.get_default_dtype()), os.environ.get('LATE')")
    kernel.run("del os.environ['LATE']")
    assert got[0] == ("tensor(0.2600)", "torch.float64", None)
    assert [("LATE" in each, "reload(edited)" in each) for each in kept.notices] == [(True, False), (False, True)]
    kept.run("import importlib; importlib.reload(edited)")
    assert (kept.each("edited.VALUE"), kept.notices) == ([3, 3], [])


def test_an_error_in_an_earlier_cells_function_shows_that_cell(kept):
    first = kept.run("def check():\n    raise KeyError('from before')")
    assert f"Cell In[{first.count}], line 3, in check" in kept.fail("check()", "RankError").traceback


def test_tab_completes_the_ranks_and_their_names(kept):
    kept.run("only_on_ranks = 1")
    line, complete = f"%%torch_distribute --on {kept.label}", kept.kernel.completions
    assert complete(f"{line}\nprint(only_o") == complete(f"{line} --out only_o") == ["only_on_ranks"]
    assert complete("%%torch_distribute\nonly_o") == []
    assert complete("%%torch_distribute --on ran") == complete("%torch_ranks stop ran") == [kept.label]


def test_two_jobs_from_one_cell_each_keep_their_own_lines(kept):
    call = "get_ipython().run_cell_magic('torch_distribute', {!r}, {!r})\n".format
    bodies = ("def divide():\n    return 1 / 0", "first = 1\nsecond = 2\ndivide()")
    reply = kept.kernel.fail("".join(call(f"--on {kept.label}", body) for body in bodies), "RankError")
    assert re.search(r"\] #2, line 4\n(?s:.*)---> 4 divide\(\)\n(?s:.*)---> 3     return 1 / 0", reply.message)


COUNTED_ROWS = """
class Rows(list):
    pickled = 0
    def __reduce__(self):
        Rows.pickled += 1
        return list, (list(self),)
rows = Rows([1])
"""


def test_only_a_cell_that_can_reach_a_value_pickles_it_again(kept):
    kernel = kept.kernel
    kernel.run(f"{COUNTED_ROWS}def total(): return sum(row for row in rows)")
    kept.run("net = nn.Linear(1, 1); sums = torch.tensor(total())\ndef twice(): return 2 * total()")
    kernel.run("Rows.pickled = 0")
    kept.run("net(sums[None].float())")
    assert kernel.value("Rows.pickled") == 0
    kept.run("class Lazy:\n    def first(self): return rows[0]\nlazy = Lazy()")
    kernel.run("Rows.pickled = 0; rows[0] = 5")
    kept.run("sums + 1")
    assert kernel.value("Rows.pickled") == 0
    assert kept.each("twice()") == [10, 10]


@pytest.mark.parametrize(
    ("in_notebook", "on_ranks"),
    [
        ("", "def read(): return rows[0]\nholder = [read]"),
        ("", "def read(): return rows[0]\nholder = [read]\ndef read(): pass"),
        ("", "holder = []\n@holder.append\ndef read(): return rows[0]"),
        ("", "def make(): return lambda: rows[0]\nholder = [make()]"),
        ("", "def read(): return rows[0]\nholder = [lambda: read()]"),
        ("", "def read():\n    while True: yield rows[0]\nholder = [read().__next__]"),
        ("", "def read(): return rows[0]\ndef keep(): return [read]\nholder = keep()"),
        ("def read(): return rows[0]\nholder = [read]", "read(), holder"),
        ("def read(): return rows[0]\ndef keep(): return [read]", "holder = keep()"),
    ],
)
def test_a_function_that_any_object_holds_sees_new_values(kept, in_notebook, on_ranks):
    kept.kernel.run(f"rows = [1]\n{in_notebook}")
    kept.run(on_ranks)
    kept.kernel.run("rows[0] = 2")
    assert kept.each("holder[0]()") == [2, 2]
