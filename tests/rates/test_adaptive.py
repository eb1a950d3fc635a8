"""The rule of AdaptiveSchedule, its arguments, and its saved state."""

import copy
import json
import pickle

from mxnet_dropblock import AdaptiveSchedule, DropBlock, load_state, save_state

import mxnet as mx
import numpy as np
import pytest

from support.ramps import differentiate, rates_of
from support.steering import HEALTHY, RUNS, adaptive_net, shares, shares_after

pytestmark = pytest.mark.filterwarnings("ignore:.*(none of its layers has trained|times apart)")


def half_way():
    schedule = AdaptiveSchedule(reference=1)
    shares(schedule, *[0.45] * 3)
    return schedule


def test_the_rule():
    found = shares(AdaptiveSchedule(), *HEALTHY, *[0.45] * 4, *[0.9] * 3)
    assert found == pytest.approx([*[0] * 6, 0.15, 0.255, 0.3285, 0.37995, 0.265965, 0.1861755])
    found = shares(AdaptiveSchedule(goal=0.5, gain=0.1), *HEALTHY, *[0.25] * 3)
    assert found[-3:] == pytest.approx([0, 0.05, 0.095])


@pytest.mark.parametrize(
    ("ratios", "reference"),
    [
        ([1.3, 0.9, 1.1, 1.2, 1.0], 1.1),
        ([0.9, 0.9, 0.8, 0.8, 0.7], 0.8**3),
        ([1.2, 0.5, 0.1, 0.02, 0.02], 0.25),
        ([0.01] * 5, 0.0025),
        ([6] * 5, 1.5),
    ],
)
def test_the_first_five_updates_learn_the_reference(ratios, reference):
    schedule = AdaptiveSchedule()
    assert shares(schedule, *ratios[:4]) == [0] * 4 and schedule.reference is None
    shares(schedule, ratios[4])
    assert schedule.reference == pytest.approx(reference)
    shares(schedule, *[0.3] * 5)
    assert schedule.reference == pytest.approx(reference)


@pytest.mark.parametrize("ratio", [0, 0.001, 0.2, 0.6, 0.9, 1, 1.3, 100])
def test_a_gap_that_never_grows_drops_nothing(ratio):
    assert shares(AdaptiveSchedule(), *[ratio] * 100) == [0] * 100


def test_a_steady_ratio_gives_a_steady_share():
    assert shares(AdaptiveSchedule(), *HEALTHY, *[0.6] * 200)[-150:] == pytest.approx([1 / 3] * 150)


@pytest.mark.parametrize("name", RUNS["differs"])
def test_a_real_run_whose_validation_data_differs_gets_little(name):
    found = shares_after(AdaptiveSchedule(), RUNS["differs"][name])
    assert np.mean(found) < 0.05 and max(found) < 0.2


@pytest.mark.parametrize("name", RUNS["overfits"])
def test_a_real_run_that_overfits_gets_its_rate(name):
    assert shares_after(AdaptiveSchedule(), RUNS["overfits"][name])[-1] > 0.8


@pytest.mark.parametrize("factor", [0.01, 0.4, 2.5, 100])
def test_figures_in_different_units_do_no_harm(factor):
    (figures,) = RUNS["underfits"].values()
    assert max(shares_after(AdaptiveSchedule(), ((a, factor * b) for a, b in figures))) == 0


@pytest.mark.parametrize("first", [[1.6, 0.5, 0.1], [1, 0, 0], [0.05, 0.8, 0.1]])
def test_a_net_that_learns_its_data_at_once_gets_its_rate(first):
    assert shares(AdaptiveSchedule(), *first, *[0.02] * 3)[-1] > 0.8


def test_the_share_comes_back_to_0_once_training_is_no_better():
    found = shares(AdaptiveSchedule(), *HEALTHY, *[0] * 30, *[1.2] * 6)
    assert found[-7] > 0.99 and found[-1] == 0


@pytest.mark.parametrize("freak", [0, 50])
@pytest.mark.parametrize("epoch", [0, 1, 2, 3, 4, 9, 10])
def test_one_freak_figure_changes_nothing(freak, epoch):
    ratios = [*[0.95] * 7, *[0.6] * 8]
    steady = shares(AdaptiveSchedule(), *ratios)
    ratios[epoch] = freak
    assert shares(AdaptiveSchedule(), *ratios) == steady and steady[-1] > 0.1


def test_with_a_reference_the_third_update_goes_straight_to_its_share():
    assert shares(AdaptiveSchedule(reference=1), *[0.09] * 4) == pytest.approx([0, 0, 0.9, 0.9])
    assert shares(AdaptiveSchedule(reference=0.5), *[0.09] * 3)[-1] == pytest.approx(0.8)


@pytest.mark.parametrize("reference", [None, 1, 3])
def test_a_validation_error_of_0_is_no_evidence(reference):
    pairs = [(0, 0), (0.1, 0)] * 3
    assert shares_after(AdaptiveSchedule(reference=reference), pairs) == [0] * 6


def test_the_goal_and_the_gain_can_be_assigned():
    schedule = half_way()
    schedule.goal, schedule.gain = 0.5, 1
    assert shares(schedule, 0.45) == pytest.approx([0.1])
    schedule.goal = 0
    assert shares(schedule, 0) == [0]
    with pytest.raises(AttributeError):
        schedule.reference = 2


@pytest.mark.parametrize(
    ("name", "bad"),
    [("goal", 2), ("gain", "1"), *(("reference", x) for x in (0, -1, True, np.inf, np.nan))],
)
def test_a_bad_setting_is_refused(name, bad):
    with pytest.raises(ValueError, match=f"{name} must be .* got {bad!r}"):
        AdaptiveSchedule(**{name: bad})


def test_printing_it_gives_a_line_for_a_log():
    start = "AdaptiveSchedule after 0 updates: share 0.000, last ratio none, reference not learned"
    assert str(AdaptiveSchedule()).startswith(start)
    schedule = half_way()
    assert str(schedule).endswith("after 3 updates: share 0.500, last ratio 0.45, reference 1")
    assert "schedule=AdaptiveSchedule(goal=0.9, gain=0.3)," in repr(DropBlock(schedule=schedule))


@pytest.mark.parametrize(
    "form", [np.float32, np.array, lambda x: mx.nd.array([[x]]), lambda x: mx.np.array(x)]
)
def test_a_figure_may_be_an_array_of_one_element(form):
    pairs = [(form(0.25), form(1))] * 3
    assert shares_after(AdaptiveSchedule(goal=0.5, reference=1), pairs)[-1] == 0.5


@pytest.mark.parametrize("bad", ["0.3", None, True, [0.3], np.ones(2), 1j])
@pytest.mark.parametrize("name", ["training_error", "validation_error"])
def test_a_bad_figure_is_refused_and_changes_nothing(name, bad):
    schedule = half_way()
    with pytest.raises(ValueError, match=f"{name} must be one number from 0 up.* got "):
        schedule.update(**{"training_error": 0.1, "validation_error": 0.5, name: bad})
    assert (schedule.share, schedule.position) == (0.5, 3)


def test_a_negative_figure_is_refused_at_the_first_update():
    with pytest.raises(ValueError, match=r"training_error must be one number from 0 up.* got -1"):
        shares_after(AdaptiveSchedule(), [(-1, 0.5)])


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), -0.1])
def test_a_figure_that_goes_wrong_in_mid_run_earns_a_warning(bad):
    schedule = half_way()
    with pytest.warns(UserWarning, match=f"validation_error is {bad}.* keeps its share of 0.5"):
        schedule.update(training_error=0.1, validation_error=bad)
    assert (schedule.share, schedule.position) == (0.5, 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda schedule: schedule.update(0.1, 0.5),
        lambda schedule: schedule.step(),
        lambda schedule: schedule.follow(None),
        lambda schedule: setattr(schedule, "position", 5),
    ],
)
def test_only_an_update_by_keyword_moves_it(call):
    with pytest.raises(TypeError, match="update"):
        call(AdaptiveSchedule())


def test_the_masks_follow_and_no_graph_is_rebuilt(ctx, hybridize):
    net, schedule = adaptive_net(reference=1)
    outputs = [differentiate(hybridize(net))]
    graph = net._cached_op
    for ratios in ([0.45] * 3, [0] * 2):
        shares(schedule, *ratios)
        outputs.append(differentiate(net))
    assert rates_of(outputs) == [0, 0.2, 0.26] and net._cached_op is graph


@pytest.mark.parametrize("updates", [0, 4, 7])
@pytest.mark.parametrize("reference", [None, 0.7])
def test_states_copies_and_pickles_carry_on_exactly(tmp_path, updates, reference):
    ratios, file = [1, 0.9, 0.95, 0.85, 0.9, 0.3, 0.2, 0.4, 0.1], tmp_path / "state"
    (net, schedule), (other, loaded) = adaptive_net(reference=reference), adaptive_net()
    shares(schedule, *ratios[:updates])
    save_state(net, file)
    load_state(other, file)
    copies = loaded, copy.deepcopy(net)[1].schedule, pickle.loads(pickle.dumps(schedule))
    expected = shares(schedule, *ratios[updates:])
    assert [shares(each, *ratios[updates:]) for each in copies] == [expected] * 3
    assert expected[-1] > 0.3


@pytest.mark.parametrize(
    "spoilt",
    [
        *({"share": 2}, {"position": -1}, {"ratios": [0.5]}, {"ratios": [0.5, None, 0.5]}),
        *({"reference": None}, {"reference": -1}, {"reference": "1"}),
    ],
)
def test_a_spoilt_state_changes_nothing(tmp_path, spoilt):
    (net, schedule), file = adaptive_net(), tmp_path / "state"
    shares(schedule, *HEALTHY, *[0.375] * 3)
    save_state(net, file)
    state = json.loads(file.read_text())
    state["layers"]["1"].update(spoilt)
    file.write_text(json.dumps(state))
    net, schedule = adaptive_net()
    with pytest.raises(ValueError, match=r"of layer '1' must be"):
        load_state(net, file)
    assert (schedule.share, schedule.position, schedule.reference) == (0, 0, None)
