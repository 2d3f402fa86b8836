"""The proof, against a small model of ranks that run random programs."""

import random

import pytest

from spark_torch_magic.job.checks import deadlocks
from spark_torch_magic.runtime.protocol.control import GroupUse
from spark_torch_magic.runtime.protocol.observations import Operation, Standstill

GROUPS = {"all": (0, 1, 2), "pair": (0, 1)}


class Rank:
    def __init__(self, number, program):
        self.number, self.program, self.awaited = number, list(program), None
        self.called = {name: [] for name, members in GROUPS.items() if number in members}
        self.messages = {"send": {}, "recv": {}}

    def call_next(self):
        name, target = self.program.pop(0)
        if name in self.messages:
            count = self.messages[name][target] = self.messages[name].get(target, 0) + 1
            self.awaited = Operation("all", 0, count, name, peer=target)
        else:
            self.awaited = Operation(target, 0, len(self.called[target]) + 1, name)
            self.called[target].append(self.awaited)

    def is_answered(self, ranks):
        if (own := self.awaited).peer is not None:
            return ranks[own.peer].messages["recv" if own.name == "send" else "send"].get(self.number, 0) >= own.number
        return all(own in ranks[member].called[own.group] for member in GROUPS[own.group])

    def report(self):
        groups = {
            name: GroupUse(
                GROUPS[name], (len(called),), *(dict(each) if name == "all" else {} for each in self.messages.values())
            )
            for name, called in self.called.items()
        }
        recent = tuple(each for called in self.called.values() for each in called)
        return Standstill(self.number, "", self.awaited, groups, recent, has_ended=not (self.program or self.awaited))


def programs(chance, is_faulty):
    made = [[], [], []]
    for _ in range(6):
        if chance.random() < 0.5:
            sender, receiver = chance.sample(range(3), 2)
            made[sender].append(("send", receiver))
            made[receiver].append(("recv", sender))
        else:
            call = chance.choice(["barrier", "allreduce"]), chance.choice(list(GROUPS))
            for member in GROUPS[call[1]]:
                made[member].append(call)
    if is_faulty:
        chance.shuffle(made[chance.randrange(3)])
    return made


@pytest.mark.parametrize("is_faulty", [False, True])
def test_old_and_partial_reports_prove_only_true_deadlocks_and_whole_ones_prove_all(is_faulty):
    deadlocked = 0
    for seed in range(500):
        chance = random.Random(seed)
        ranks = [Rank(number, program) for number, program in enumerate(programs(chance, is_faulty))]
        reports, accused = {}, set()
        while able := [each for each in ranks if (each.is_answered(ranks) if each.awaited else each.program)]:
            rank = chance.choice(able)
            if rank.awaited:
                rank.awaited = None
            else:
                rank.call_next()
            looked_at = chance.choice(ranks)
            reports[looked_at.number] = looked_at.report()
            accused |= deadlocks.find(reports)
        stuck = {rank.number for rank in ranks if rank.awaited}
        assert accused <= stuck, seed
        assert deadlocks.find({rank.number: rank.report() for rank in ranks}) == stuck, seed
        deadlocked += bool(stuck)
    assert (deadlocked > 100) == is_faulty


def test_on_a_gpu_a_mismatch_or_an_ended_peer_is_proof_wherever_the_ranks_stand():
    def report(rank, *calls, has_ended=False):
        recent = tuple(Operation("0", 1, number, *call, is_queued=True) for number, call in enumerate(calls, 1))
        return Standstill(rank, "at line 3", None, {"0": GroupUse((0, 1), (0, len(calls)), {}, {})}, recent, has_ended)

    same, other = ("allreduce", 4), ("allreduce", 8)
    assert deadlocks.find({0: report(0, same, same), 1: report(1, same)}) == set()
    assert deadlocks.find({0: report(0, same, same), 1: report(1, same, has_ended=True)}) == {0}
    assert deadlocks.find({0: report(0, same, same), 1: report(1, same, other)}) == {0, 1}
