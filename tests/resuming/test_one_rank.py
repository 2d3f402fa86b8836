"""A loop that is cut short anywhere ends, when it is run again, exactly as one that was left alone."""

import collections
import copy
import itertools
import json
import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

from spark_torch_magic import load_checkpoint, report, resumable


class Crash(Exception):
    pass


class Augmented(Dataset):
    """Draws from all three global streams."""

    rows = torch.arange(40.0).view(10, 4) / 40
    reads = 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        Augmented.reads += 1
        return self.rows[index] + torch.rand(4) * random.random() * np.random.rand()


class Counting:
    """A loader of the user's own, whose passes differ."""

    def __init__(self):
        self.state = {"epoch": 0, "at": 0}

    def __iter__(self):
        while self.state["at"] < 5:
            self.state["at"] += 1
            yield torch.full((2, 4), self.state["epoch"] + self.state["at"] / 10)
        self.state = {"epoch": self.state["epoch"] + 1, "at": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Augmented(), 2, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "torchdata": lambda: StatefulDataLoader(Augmented(), 2, shuffle=True),
    "user's own": Counting,
    "workers": lambda: DataLoader(Augmented.rows, 2, shuffle=True, num_workers=1, persistent_workers=True),
}


def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1))


def training(loader, crashes, wrap, every, accumulate, epochs=3):
    model, loader, rng = network(), LOADERS[loader](), np.random.default_rng(1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    log, steps = {"losses": [], "by_epoch": collections.defaultdict(list), "best": None}, torch.zeros(())
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "log": log, "steps": steps}
    state |= {"loader": loader} if isinstance(loader, Counting) else {}
    for epoch in resumable(range(epochs), every=every, **state):
        scale = torch.rand(()) + rng.random()
        if epoch:
            scheduler.step()
        if epoch == 1:
            model[0].bias.requires_grad_(False)
        log["losses"].append(f"epoch {epoch}")
        steps += 100
        for batch in resumable(wrap(loader)):
            loss = model(batch[1] if type(batch) is tuple else batch).square().mean() * scale * rng.random()
            loss.backward()
            steps += 1
            if next(crashes):
                raise Crash
            if int(steps) % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
            log["losses"].append(loss.item())
            log["by_epoch"][epoch].append(loss.detach())
        log["best"] = copy.deepcopy(model)
        if next(crashes):
            raise Crash
    parts = [*model.state_dict().values(), *log.pop("best").parameters(), steps, torch.rand(1)]
    return [each.tolist() for each in parts], repr(log), random.random(), np.random.rand(), rng.random()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.long("workers")
@pytest.mark.repeat(1, 2)
def test_crashes_anywhere_leave_the_result_of_a_plain_loop(run, capsys, loader, seed):
    draw = random.Random(f"{loader} {seed}")
    wrap = [lambda each: each, enumerate, lambda each: tqdm(each, disable=True)][seed]
    wrap = (lambda each: each) if loader == "user's own" else wrap
    arguments = wrap, draw.choice([1, 2, 3]), draw.choice([1, 1, 3])
    expected = run(training, loader, itertools.repeat(False), *arguments, folder=None)
    points = set(draw.sample(range(4, 18), 4))
    crashes = map(points.__contains__, itertools.count())
    for _ in points:
        with pytest.raises(Crash):
            run(training, loader, crashes, *arguments)
    assert run(training, loader, crashes, *arguments) == expected
    notices = capsys.readouterr().err.splitlines()
    assert len(notices) >= 2
    assert all(each.startswith("Resuming from ") for each in notices), notices


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("loader", LOADERS)
def test_a_finished_run_is_restored_and_goes_on_with_more_epochs(run, capsys, tmp_path, loader):
    arguments = training, loader, itertools.repeat(False), lambda each: each, None, 1
    first = run(*arguments, 2)
    assert first == run(*arguments, 2, folder=None)
    assert run(*arguments, 2, seed=5) == first
    assert "Nothing was left to do: the loop had done all its iterations. Restored `model`" in capsys.readouterr().err
    assert os.listdir(tmp_path / "run") == ["checkpoint-000001.stm-v2"]
    assert run(*arguments, 4) == run(*arguments, 4, folder=None)
    assert capsys.readouterr().err == f"Resuming from {tmp_path}/run/checkpoint-000001.stm-v2, at iteration 3 of 4.\n"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_loader_with_a_state_is_not_read_again(run):
    def loop(last):
        for _ in resumable(StatefulDataLoader(Augmented()), every=1):
            if Augmented.reads == last:
                raise Crash

    Augmented.reads = 0
    with pytest.raises(Crash):
        run(loop, 7)
    Augmented.reads = 0
    run(loop, None)
    assert Augmented.reads == 4


def with_break(seen, wrap):
    for turn in wrap(resumable(range(9), seen=seen)):
        seen.append(turn)
        if turn == 2:
            break


def with_return(seen, wrap):
    for turn in wrap(resumable(range(9), seen=seen)):
        for _ in wrap(resumable(range(2))):
            try:
                if turn == 2:
                    return seen.append(turn)
            finally:
                pass
        seen.append(turn)
    return None


@pytest.mark.parametrize("loop", [with_break, with_return])
@pytest.mark.parametrize("wrap", [iter, tqdm])
def test_a_break_finishes_the_run(run, capsys, loop, wrap):
    run(loop, [], wrap)
    run(loop, seen := ["stale"], wrap)
    assert seen == [0, 1, 2]
    assert "Nothing was left to do: the loop had ended with a break" in capsys.readouterr().err


@pytest.mark.parametrize("wrap", [iter, tqdm])
@pytest.mark.parametrize("error", [Crash, KeyboardInterrupt, SystemExit])
def test_an_exception_saves_nothing_of_its_turn(run, tmp_path, wrap, error):
    def loop(seen):
        for turn in wrap(resumable(range(9), seen=seen, every=2)):
            seen.append(turn)
            if turn == 5:
                raise error

    with pytest.raises(error):
        run(loop, [])
    assert load_checkpoint(tmp_path / "run") == {"seen": [0, 1, 2, 3]}


@pytest.mark.parametrize(
    "wrap", [enumerate, lambda each: enumerate(tqdm(each)), lambda each: zip(range(9), each, strict=False)]
)
def test_counting_around_resumable_is_refused_before_the_first_turn(run, wrap):
    with pytest.raises(ValueError, match=r"Put resumable outermost: resumable\((enumerate|zip)\("):
        run(lambda: [pytest.fail("it ran") for _ in wrap(resumable(range(3)))])


def changeable(width=8, optimizer="Adam", epochs=range(3), batches=4, keyword="model", extra=False, is_nested=True):
    model = network(width)
    if extra:
        model.append(nn.Linear(1, 1))
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), 0.1)
    for epoch in resumable(epochs, every=1, optimizer=optimizer, **{keyword: model}):
        for batch in resumable(range(batches)) if is_nested else ():
            optimizer.step()
            if (epoch, batch) == (1, 2):
                raise Crash


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"width": 9}, "had the shape (8, 4), and now has (9, 4)"),
        ({"extra": True}, "only this code's `"),
        ({"keyword": "net"}, "only the checkpoint's loop has `model`, and only this code's loop has `net`"),
        ({"optimizer": "SGD"}, "`optimizer` was of the kind Adam, and is now SGD"),
        ({"batches": 5}, "its inner loop had 4 iterations, and this one has 5"),
        ({"epochs": range(1, 4)}, "the item of iteration 1 was 0, and is now 1"),
        ({"epochs": range(1)}, "it is at iteration 2 of 3, and this loop ends before that iteration"),
        (
            {"is_nested": False},
            "at iteration 2 of 3, and inside it at iteration 3 of 4, and this code did not start that inner",
        ),
    ],
)
def test_a_checkpoint_of_other_code_is_refused_and_left_alone(run, tmp_path, change, difference):
    with pytest.raises(Crash):
        run(changeable)
    before = sorted((tmp_path / "run").rglob("*"))
    with pytest.raises(RuntimeError, match="does not fit this code") as refusal:
        run(lambda: changeable(**change))
    assert difference in str(refusal.value)
    assert sorted((tmp_path / "run").rglob("*")) == before


def test_an_edited_learning_rate_and_an_unseeded_order_are_pointed_out(run, capsys):
    def loop(rate):
        optimizer, rows = torch.optim.SGD(network().parameters(), rate), torch.randn(5, 2)
        for _ in resumable(range(1), optimizer=optimizer, every=1):
            for turn, _ in resumable(enumerate(rows)):
                optimizer.step()
                if turn == 2:
                    raise Crash

    for seed, rate in enumerate([0.1, 0.5]):
        with pytest.raises(Crash):
            run(loop, rate, seed=seed)
    notices = capsys.readouterr().err
    assert "`optimizer` is made with lr=0.5, but goes on from the checkpoint, where it was made with 0.1" in notices
    assert "is not the one that was due" in notices


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": 0}, "Put it in a dict"),
        ({"log": {"f": lambda: 0}}, "cannot save `log`"),
        *[({"every": each}, "every is a number of iterations") for each in (0, 1.5, True, "5", "soon")],
    ],
)
def test_what_cannot_be_saved_is_refused_before_the_first_turn(run, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(lambda: [pytest.fail("it ran") for _ in resumable(range(3), **arguments)])


def phases(crashes, first=2):
    """Two loops in a row, the second over folds that each have a model, and state that only an inner loop is given."""
    base, results, total = nn.Linear(1, 1), [], torch.zeros(1)
    for _ in resumable(range(first), base=base, every=1):
        base.bias.data += torch.rand(1)
    for _ in resumable(range(2), results=results, every=1):
        model = copy.deepcopy(base)
        for rate in (1, 10):
            for _ in resumable(range(2), model=model, total=total):
                model.bias.data += rate * torch.rand(1)
                total += model.bias.data
                if next(crashes):
                    raise Crash
        results.append(model.bias.item())
    return results, total.item()


@pytest.mark.parametrize("point", range(8))
def test_loops_in_a_row_and_the_state_of_inner_loops_are_resumed(run, point):
    expected, crashes = run(phases, itertools.repeat(False), folder=None), map(point.__eq__, itertools.count())
    with pytest.raises(Crash):
        run(phases, crashes, keep_checkpoints=1)
    assert [run(phases, crashes, keep_checkpoints=1) for _ in range(2)] == [expected] * 2
    with pytest.raises(RuntimeError, match="the resumable loop before this one has trained differently"):
        run(phases, crashes, 3)


def test_a_dict_entry_that_was_replaced_is_not_restored_into_what_it_first_was(run):
    def loop():
        weights = torch.zeros(1)
        best = {"weights": weights}
        for turn in resumable(range(3), weights=weights, best=best):
            weights += 1
            best["weights"] = best["weights"] if turn else weights.clone()
        return weights.item(), best["weights"].item()

    assert [run(loop), run(loop)] == [(3, 1)] * 2


@pytest.mark.parametrize(("goal", "epoch"), [("minimize", 2), ("maximize", 0)])
def test_the_best_checkpoint_has_the_weights_that_earned_it_and_is_never_pruned(run, tmp_path, goal, epoch):
    def loop(losses):
        steps = torch.zeros(())
        for loss in resumable(losses, steps=steps, every=2):
            for _ in resumable(range(5)):
                steps += 1
            report(loss=loss)

    for losses in ([9, 4, 1, 2], [9, 4, 1, 2, float("nan"), 3, 5]):
        run(loop, losses, keep_checkpoints=1, **{goal: "loss"})
        assert load_checkpoint(tmp_path / "run", best=True)["steps"] == 5 * (epoch + 1)
        assert load_checkpoint(tmp_path / "run")["steps"] == 5 * len(losses)
        assert len(os.listdir(tmp_path / "run")) == 2


def counted(seen, turns=4):
    for turn in resumable(range(turns), seen=seen, every=1):
        seen.append(turn)
    return seen


def test_only_a_complete_and_whole_checkpoint_counts(run, capsys, tmp_path):
    run(counted, [])
    _, cut, unfinished = sorted((tmp_path / "run").iterdir())
    assert json.loads((cut / "checkpoint.json").read_text())["format"] == 2
    (unfinished / "checkpoint.json").unlink()
    os.truncate(next(cut.glob("*.distcp")), 10)
    assert load_checkpoint(tmp_path / "run") == {"seen": [0, 1]}
    assert f"damaged or cut short: {cut.name}" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match=r"No checkpoint in .* has a score"):
        load_checkpoint(tmp_path / "run", best=True)
    assert run(counted, []) == [0, 1, 2, 3]
    assert not unfinished.exists()
    (tmp_path / "run" / "checkpoint-000099.stm-v3").mkdir()
    with pytest.raises(RuntimeError, match="newer release"):
        run(counted, [])


def test_a_failed_save_costs_a_notice_and_a_failed_last_one_raises(run, capsys, monkeypatch, tmp_path):
    def loop(seen):
        for turn in resumable(range(4), seen=seen, every=1):
            seen.append(turn)
            if turn == 2:
                monkeypatch.setattr(os, "fsync", lambda _: os.write(os.open("/dev/full", os.O_WRONLY), b"."))

    with pytest.raises(OSError, match=r"its last checkpoint was not saved.*No space.*The last good one is"):
        run(loop, seen := [])
    assert seen == [0, 1, 2, 3]
    assert "A checkpoint was not saved" in capsys.readouterr().err
    assert load_checkpoint(tmp_path / "run")["seen"] in ([0], [0, 1])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torchs_own_tools_read_a_checkpoint(run, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    def trained(turns):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), turns / 10)
        for _ in resumable(range(turns), model=model, optimizer=optimizer):
            model(torch.rand(3, 4)).sum().backward()
            optimizer.step()
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    expected, loaded = run(trained, 2), run(trained, 1, folder=None)
    dcp.load(loaded, checkpoint_id=(folder := tmp_path / "run" / "checkpoint-000001.stm-v2"))
    assert repr(loaded) == repr(expected) == repr(load_checkpoint(tmp_path / "run"))
    dcp_to_torch_save(folder, tmp_path / "whole.pt")
    torch.testing.assert_close(torch.load(tmp_path / "whole.pt")["model"], dict(expected["model"]), rtol=0, atol=0)


ROWS = torch.arange(96.0).view(6, 4, 4) / 96


def step(model, optimizer, rows):
    optimizer.zero_grad()
    (loss := model(rows).square().mean()).backward()
    optimizer.step()
    return loss.item()


def validated(tick):
    """Validation comes before, inside and after the training loop, and each result is divided by its count."""
    optimizer, log = torch.optim.Adam((model := network()).parameters()), {"steps": 0, "means": []}

    def validate():
        with torch.no_grad():
            losses = [model(rows).mean().item() + tick() for rows in resumable(ROWS[:2])]
        log["means"].append(sum(losses) / len(losses))

    for _ in resumable(range(2), model=model, optimizer=optimizer, log=log, every=1):
        validate()
        for rows in resumable(ROWS[:4]):
            last = step(model, optimizer, rows) + tick()
            log["steps"] += 1
            if log["steps"] % 3 == 0:
                validate()
        validate()
        log["means"].append(last)
    return model, log


def unfrozen(tick):
    """A lazy model with a generator of its own, whose first layer joins the optimizer later."""
    model = nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(1))
    model.noise, optimizer = torch.Generator().manual_seed(1), torch.optim.Adam(model[1].parameters())
    for epoch in resumable(range(4), model=model, optimizer=optimizer, every=1):
        rng = np.random.default_rng(epoch)
        if epoch == 1:
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
        for rows in resumable(ROWS):
            model.zero_grad()
            step(model, optimizer, rows + rng.random() + torch.rand((), generator=model.noise) + tick())
    return model, None


def two_paces(tick):
    """One optimizer steps in each turn, and the other accumulates over four."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in model]
    for turn in resumable(range(24), model=model, optimizers=optimizers, every=1):
        step(model, optimizers[1], ROWS[turn % 6] + tick())
        if turn % 4 == 3:
            optimizers[0].step()
            optimizers[0].zero_grad()
    return model, None


def accelerated(tick):
    from accelerate.data_loader import prepare_data_loader

    optimizer = torch.optim.Adam((model := network()).parameters())
    loader = DataLoader(ROWS.view(24, 4), 4, shuffle=True)
    loader = prepare_data_loader(loader, num_processes=1, process_index=0, use_seedable_sampler=True)
    for _ in resumable(range(4), model=model, optimizer=optimizer, every=1):
        for rows in resumable(loader):
            step(model, optimizer, rows + tick())
    return model, None


@pytest.mark.parametrize("training", [validated, unfrozen, two_paces, accelerated])
@pytest.mark.parametrize("point", [6, 9, 13, 17])
@pytest.mark.repeat(9, 17)
def test_other_shapes_of_loop_are_resumed_exactly(run, capsys, training, point):
    def outcome(ticks):
        model, log = training(lambda: 0 / (next(ticks) != point))
        return [each.tolist() for each in model.parameters()], log

    expected, ticks = run(outcome, itertools.repeat(-1), folder=None), itertools.count()
    with pytest.raises(ZeroDivisionError):
        run(outcome, ticks)
    assert run(outcome, ticks) == expected
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.startswith("Resuming from")


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_break_for_an_exception_does_not_finish_the_run(run, capsys, is_nested):
    def loop(failing):
        seen, stop = [], False
        for turn in resumable(range(4), seen=seen, every=1):
            try:
                for _ in resumable([0]) if is_nested else [0]:
                    seen.append("half")
                    seen[-1] = turn // (turn != failing)
            except ZeroDivisionError as error:
                if not is_nested:
                    break
                stop = error
            if stop:
                break
        return seen

    assert [run(loop, 2), run(loop, None)] == [[0, 1, "half"], [0, 1, 2, 3]]
    assert "so its end was not saved" in capsys.readouterr().err


def test_a_loop_that_is_tried_again_in_the_same_job_goes_on(run):
    def retried(seen, ticks):
        for _ in range(2):
            try:
                for turn in resumable(range(5), seen=seen, every=1):
                    seen.append(turn // (next(ticks) != 3))
            except ZeroDivisionError:
                continue
        return seen

    assert run(retried, [], itertools.count()) == [0, 1, 2, 3, 4]


def test_other_code_that_goes_on_from_a_finished_run_does_not_prune_it(run, capsys, tmp_path):
    run(counted, [], 2, keep_checkpoints=1)
    (finished,) = (tmp_path / "run").iterdir()
    run(lambda seen: [seen.append(-turn) for turn in resumable(range(6), seen=seen, every=1)], [], keep_checkpoints=1)
    assert "its code was different" in capsys.readouterr().err
    assert (finished.exists(), len(os.listdir(tmp_path / "run"))) == (True, 2)


def test_what_a_loop_uses_and_does_not_save_is_named(run, capsys):
    def careless():
        batches, steps, centre = iter(DataLoader(range(9))), 0, torch.zeros(1)
        for _ in (each for each in resumable(range(4), centre=centre, every=3)):
            centre = centre + next(batches)
            steps += 1  # noqa: SIM113

    run(careless)
    notices = capsys.readouterr().err
    for phrase in (
        "iterator `batches`",
        "`steps` changes in the loop",
        "`centre` is now another",
        "generator `<genexpr>`",
    ):
        assert notices.count(phrase) == 1


def forgetful(passed, failing=None):
    model, best = network(), 9.0
    optimizer = torch.optim.Adam(model.parameters())
    scheduler, average = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.optim.swa_utils.AveragedModel(model)
    state = {"model": model, "optimizer": optimizer, "weights": model.state_dict()}
    for _ in resumable(range(2), every=2, **{name: state[name] for name in passed}):
        total = 0.0
        for turn in resumable(range(6)):
            total += step(model, optimizer, ROWS[turn]) / (turn != failing)
            scheduler.step()
            average.update_parameters(model)
            best = min(best, total)


@pytest.mark.parametrize("passed", [(), ("optimizer",), ("weights", "optimizer")])
def test_a_loop_that_trains_a_model_which_it_does_not_save_is_refused(run, tmp_path, passed):
    with pytest.raises(ValueError, match="This loop trains `model`, which resumable does not save"):
        run(forgetful, passed)
    assert load_checkpoint(tmp_path / "run") is None


def test_a_forgotten_optimizer_scheduler_average_best_value_or_sum_is_named(run, capsys):
    with pytest.raises(ZeroDivisionError):
        run(forgetful, ["model"], 3)
    named = sorted(line.partition(" changes in the loop")[0] for line in capsys.readouterr().err.splitlines())
    assert named == ["`average`", "`best`", "`optimizer`", "`scheduler`"]
    run(forgetful, ["model"])
    assert "they lack the iterations before the resume: `total`" in capsys.readouterr().err


def test_the_best_is_saved_in_the_middle_of_an_accumulation_but_never_resumed_from(run, tmp_path):
    def loop(failing):
        optimizer, scored = torch.optim.SGD((model := nn.Linear(4, 1)).parameters(), 0.1), []
        for epoch in resumable(range(3), model=model, optimizer=optimizer, scored=scored, every=1):
            for turn, rows in resumable(enumerate(ROWS[:5], 5 * epoch)):
                (model(rows).sum() * (1 // (turn != failing))).backward()
                if turn % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad()
            scored.append(model.bias.item())
            report(loss=epoch)
        return scored

    with pytest.raises(ZeroDivisionError):
        run(loop, 5, minimize="loss")
    assert run(loop, None, minimize="loss") == (expected := run(loop, None, folder=None))
    assert load_checkpoint(tmp_path / "run", best=True)["model"]["bias"].item() == expected[0]
