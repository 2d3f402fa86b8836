"""Nothing but the user's own assignment, an edit or `--in` changes what kept ranks have trained."""

import pytest
from helpers.kept import Kept

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head, self.calls, self.seen = nn.BatchNorm1d(2), nn.Linear(2, 1), 0, []
    def forward(self, x):
        self.calls += 1
        return self.remember(self.head(self.norm(x)))
    def remember(self, y):
        self.last = y.detach(); self.seen.append(len(y))
        return y
"""
TRAINING = """
model = DDP(Net()); optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
def step():
    optimizer.zero_grad(); model(torch.rand(4, 2)).sum().backward(); optimizer.step()
step()
"""
# By a string, so that looking sends nothing.
STATE = "(lambda m: (type(m).__name__, [each.tolist() for each in m.state_dict().values()]))(globals()['model'])"


@pytest.fixture
def trained(kept):
    """Ranks that have trained on since the notebook fetched its copy."""
    kept.kernel.run(NET)
    kept.run(TRAINING, "--out model,optimizer")
    kept.run("step()")
    kept.state = kept.each(STATE)
    return kept


def weights_in_notebook(kept):
    return kept.kernel.value("[each.tolist() for each in model.state_dict().values()]")


def assert_refused(kept, cell="step()"):
    message = kept.fail(cell, "LaunchError").message
    assert ("--in model" in message, "--out model" in message) == (True, True)
    assert kept.each(STATE) == kept.state


def test_fetching_one_set_of_ranks_model_leaves_anothers(trained):
    other = Kept(trained.place)
    other.run(TRAINING, "--out model")
    theirs = other.each(STATE)
    assert_refused(trained)
    trained.run("", "--out model")
    assert (weights_in_notebook(trained), trained.each(STATE)) == (trained.state[0][1], trained.state)
    other.run("", "--gather model")
    assert other.each(STATE) == theirs


def test_an_ordinary_jobs_result_is_refused_and_both_ways_on_work(trained):
    job = "%%torch_distribute -n 1 --out model\nmodel = Net()"
    trained.kernel.run(job)
    assert_refused(trained, "model.eval()")
    trained.run("", "--out model")
    trained.run("step()")
    trained.kernel.run(job)
    trained.run("", "--in model")
    assert ["no wrapper (DistributedDataParallel)" in each for each in trained.notices] == [False, True]
    assert trained.each(STATE)[1] == ("Net", weights_in_notebook(trained))


def test_looking_is_no_change(trained):
    for looking, notices in [
        ("model = model.to('cpu')", 0),
        ("model = model.cpu().float(); optimizer = optimizer", 0),
        ("model(torch.rand(3, 2)).sum().backward()", 1),  # In train mode, which moves the running statistics.
        ("model.eval(); model(torch.rand(3, 2)); print(model.last, model.calls); model.train()", 0),
    ]:
        trained.kernel.run(looking)
        assert "Sent" not in trained.run("model, optimizer;").text
        assert (len(trained.notices), trained.each(STATE)) == (notices, trained.state)


def test_an_edit_of_a_buffer_is_sent_though_predicting_writes_it_too(trained):
    trained.kernel.run("model(torch.rand(3, 2)); model.norm.running_mean.fill_(7)")
    norm = "model.module.norm"
    assert trained.each(f"{norm}.running_mean.tolist(), int({norm}.num_batches_tracked)") == [([7, 7], 2)] * 2


def test_any_other_change_to_the_stale_copy_is_refused(trained):
    for change in [
        "model.head.requires_grad_(False)",
        "model.calls = 0",
        "model = model.double()",
        "model.half().float()",
        "model = nn.Sequential(model, nn.Sigmoid())",
        "model = model.head",
    ]:
        trained.kernel.run(change)
        assert_refused(trained)
        trained.run("", "--out model")
        trained.run("step()")
        trained.state = trained.each(STATE)


def test_an_edit_of_a_model_that_the_ranks_have_replaced_is_refused(trained):
    trained.run(TRAINING)
    trained.state = trained.each(STATE)
    trained.kernel.run("model.eval()")
    assert_refused(trained)


def test_a_new_model_at_the_old_ones_address_is_not_taken_for_it(kept):
    kept.run("model = nn.Linear(1, 1)", "--out model")
    kept.run("""
        address, model, blanks = id(model), None, []
        while id(model) != address and len(blanks) < 10**6:
            blanks.append(model := nn.Linear.__new__(nn.Linear))
        del blanks; model.__init__(1, 1)
    """)
    kept.kernel.run("model.bias.data.fill_(5)")
    assert "--in model" in kept.fail("model.bias", "LaunchError").message


def test_optimizers_and_models_in_containers_are_guarded_and_named_together(trained):
    trained.kernel.run("nets = {'a': nn.Linear(1, 1)}; config = {'model': model}")
    trained.run("nets['a'].bias.data += 1; config")
    trained.kernel.run("nets['b'] = 1; config['b'] = 1; optimizer.state.clear()")
    assert "--in nets,optimizer." in trained.fail("nets, optimizer, config", "LaunchError").message
    assert trained.each("config['b'], config['model'] is model.module") == [(1, True)] * 2


def test_the_only_side_that_has_changed_a_model_wins_and_a_lost_wrapper_is_named(kept):
    kept.kernel.run("model = nn.Linear(2, 1)")
    kept.run("model = DDP(model); model(torch.ones(2));")
    kept.kernel.run("model.bias.requires_grad_(False)")
    assert kept.each("model.bias.requires_grad") == [False, False]
    assert ["no wrapper" in each for each in kept.notices] == [True]


def test_a_new_model_is_sent_only_to_a_cell_that_uses_it(trained):
    trained.run("history = [lambda: model]")
    trained.kernel.run("model = Net()")
    trained.run("history.append(1)")
    assert "does not name it" in trained.notices[0]
    assert trained.each(STATE) == trained.state
    trained.run("step()")
    assert [name for name, _ in trained.each(STATE)] == ["Net", "Net"]


def test_a_new_model_around_the_same_backbone_is_the_users_own(kept):
    make = "model = nn.Sequential(backbone, nn.Linear(1, {}))"
    kept.kernel.run("backbone = nn.Linear(1, 1); " + make.format(1))
    kept.run("model[1].bias.data += 1")
    kept.kernel.run(make.format(2))
    assert kept.each("model[1].out_features") == [2, 2]


def test_a_cell_that_makes_its_model_anew_is_not_refused(kept):
    kept.kernel.run("def train():\n    model.bias.data += 1")
    cell = "model = nn.Linear(1, 1); train()"
    kept.run(cell)
    kept.kernel.run(f"%%torch_distribute -n 1 --out model\n{cell}")
    kept.run(cell)
    assert kept.notices == []


@pytest.mark.parametrize("use", ["ddp(torch.ones(1))", "scheduler.step()"])
def test_an_edit_arrives_before_a_cell_that_reaches_the_model_through_another_name(kept, use):
    cell = "model = nn.Linear(1, 1); ddp = DDP(model); optimizer = torch.optim.SGD(ddp.parameters(), 1)\n"
    kept.run(cell + "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)", "--out model")
    kept.kernel.run("model.bias.data.fill_(5)")
    assert "Sent: model's bias" in kept.run(use).text


def test_rolling_an_optimizer_back_to_what_was_fetched_is_seen(kept):
    kept.kernel.run(NET)
    cell = TRAINING + "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)"
    kept.run(cell, "--out model,optimizer,scheduler")
    kept.run("step(); scheduler.step()")
    load = (
        "import copy\nfor each in (model, optimizer, scheduler): each.load_state_dict(copy.deepcopy(each.state_dict()))"
    )
    kept.kernel.run(load)
    assert "--in scheduler,optimizer." in kept.fail("scheduler.last_epoch", "LaunchError").message
    momentum = "optimizer.state[{}.head.bias]['momentum_buffer'].item(), scheduler.last_epoch"
    assert kept.each(momentum.format("model.module"), "--in scheduler,optimizer") == [(4, 0)] * 2


def test_older_weights_under_a_new_object_are_sent_with_a_notice(trained):
    trained.kernel.run("import copy; model = copy.deepcopy(model)")
    trained.run("model.training")
    assert "have replaced the ranks' newer ones" in trained.notices[0]


def test_a_model_that_a_running_cell_may_be_training_is_not_replaced(kept):
    kept.kernel.run("model = nn.Linear(2, 1)")
    kept.run("model; time.sleep(600)", "--background")
    kept.kernel.run("model.bias.requires_grad_(False)")
    assert "--in model" in kept.fail("model", "LaunchError").message
    kept.kernel.run("%torch_cancel")
