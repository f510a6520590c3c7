"""Random sequences of what users do, in two projects with the same names, lose nothing and show the right numbers."""

import random
from collections import Counter

import pytest

from tests.cluster.sequences.player import Player, Project
from tests.cluster.user import User

ACTIONS = 12
# Where work has been lost before.
RISKY = {("go_back", "requeue"), ("edit_data", "requeue")}


def weight(player, action, done):
    """What has been rare is likely, so that a short sequence has every action."""
    if (player.last_action, action) in RISKY or action == "submit":
        return 8
    return 1.5 if action == "train" else (6 if action == "go_back" else 2) / (1 + done[action]) ** 2


def play(user, seed, length):
    """Give how often each action was taken."""
    chance, done = random.Random(seed), Counter()
    first, second = Project(user), Project(User(user.cluster, directory="second"))
    players = [Player(first, "baseline"), Player(second, "baseline", by_hand=(1, 2, 3))]
    for number in range(length):
        options = [(player, action) for player in players for action in player.possible()]
        ((player, action),) = chance.choices(options, [weight(*option, done) for option in options])
        print(number, player.user.dir.name, action)
        done.update([action, *({(player.last_action, action)} & RISKY)])
        player.last_action = action
        getattr(player, action)(chance)
        player.settle()
        player.compare_status()
        for each in players:
            each.compare_files()
    return done


def test_a_short_sequence_with_every_action_agrees_with_the_model(user):
    done = play(user, seed=3, length=31)
    assert len(done.keys() - RISKY) == ACTIONS and done.keys() >= RISKY


@pytest.mark.long
@pytest.mark.parametrize("seed", range(10, 16))
def test_longer_sequences_agree_with_the_model(user, seed):
    assert play(user, seed, length=60)["train"]
