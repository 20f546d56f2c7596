"""`Plan`'s replicas, micro-batches and cuts, and version 2 of its file."""

import json
import pickle
from pathlib import Path

import pytest
import torch

from abreast import Plan

from helpers.placement import assert_any_damage_is_caught

# Version 2 must stay readable for ever. Never edit this file: add another for a new version.
TEXT = Path(__file__).with_name("plan-v2.json").read_text(encoding="utf-8")
CONTENT = json.loads(TEXT)
RELEASED = Path(__file__).parents[2] / "released" / "4246810" / "plan.json"


def edited(**fields):
    return json.dumps({**CONTENT, **fields})


def cards(*numbers):
    return [torch.device("cuda", number) for number in numbers]


def test_version_2_is_read_and_written_again():
    plan = Plan.from_json(TEXT)
    assert (plan.replicas, plan.microbatches, plan.speed_up) == (2, 4, 3)
    assert (plan.devices, plan.replica_devices) == (cards(0, 1), [cards(0, 1), cards(2, 3)])
    assert plan.cuts == {"têtes.weight": tuple(cards(0, 1, 2, 3))}
    assert plan.to_json() == pickle.loads(pickle.dumps(plan)).to_json() == TEXT


def test_the_table():
    assert str(Plan.from_json(TEXT)).splitlines()[2:] == [
        "cuda:0  [###############.....]       9 GB of 12 GB    400 MB    25%  encoder",
        "cuda:1  [#############.......]       8 GB of 12 GB    400 MB    25%  decoder, têtes",
        "cuda:2  [##########..........]       6 GB of 12 GB    400 MB    25%  (a replica of cuda:0)",
        "cuda:3  [########............]       5 GB of 12 GB    400 MB    25%  (a replica of cuda:1)",
        "Recomputed: encoder",
        "Cut over cuda:0, cuda:1, cuda:2, cuda:3: têtes.weight",
        "Chosen: 2 replicas of 2 stages, 4 micro-batches, 1 cut weight, 1 recomputed module",
        "Predicted: 400 ms a step, 3.00x one device",
        "Runner-up: 1 replica of 4 stages, 8 micro-batches (480 ms a step, 2.50x one device)",
        "Meeting points, across which micro-batches cannot overlap: batch_norm in encoder.norm",
        "Assumed: 10 TFLOP/s, memory at 400 GB/s, links at 25 GB/s, 100,000 kernels/s",
    ]
    assert "<p>Predicted: 400 ms" in Plan.from_json(TEXT)._repr_html_()
    assert str(Plan({"": "cuda:0"}, cuts={"w": ["cuda:0", "cuda:1"]})).splitlines()[1:] == [
        "cuda:0  (all)",
        "cuda:1  (parts of cut weights)",
        "Cut over cuda:0, cuda:1: w",
        "Runs as 1 replica of 1 stage, 1 cut weight",
    ]


def test_a_plan_that_needs_nothing_new_is_version_1_byte_for_byte():
    assert Plan.from_json(text := RELEASED.read_text()).to_json() == text
    plain = Plan({"a": 0, "b": 1}).to_json()
    assert Plan({"a": 0, "b": 1}, replica_devices=[[1, 0]], microbatches=1, cuts={}).to_json() == plain
    emptied = Plan.from_json(edited(replica_devices=[], microbatches=None, cuts={}))
    assert json.loads(emptied.to_json())["version"] == 1


@pytest.mark.parametrize(
    "new", [{"replica_devices": [["cpu"], ["cpu"]]}, {"microbatches": 2}, {"cuts": {"w": ["cpu", 0]}}], ids=str
)
def test_each_new_field_makes_version_2(new):
    plan = Plan({"": "cpu"}, **new)
    assert json.loads(plan.to_json())["version"] == 2
    assert Plan.from_json(plan.to_json()) == plan != Plan({"": "cpu"})


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(CONTENT, sort_keys=True).encode("utf-16"),
        edited(microbatches=4.0),
        edited(replica_devices=[["cuda:1", "CUDA: 0"], ["cuda:3", "cuda:2"]]),
    ],
    ids=["sorted, in utf-16", "a float", "stages in another order"],
)
def test_other_spellings_are_read(text):
    assert json.loads(Plan.from_json(text).to_json()) == CONTENT


@pytest.mark.parametrize(
    "change",
    [
        {"microbatches": 8},
        {"replica_devices": [["cuda:0", "cuda:1"], ["cuda:3", "cuda:2"]]},
        {"cuts": {"têtes.weight": ["cuda:0", "cuda:1"]}},
    ],
    ids=str,
)
def test_an_edit_drops_the_predictions(change):
    plan = Plan.from_json(edited(**change))
    assert (plan.peak_bytes, plan.speed_up) == ({}, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 1}, r"has \['replica_devices', 'microbatches', 'cuts'\], which version 1 lacks"),
        ({"replicas": 2}, r"unknown fields \['replicas'\].*may have.*'replica_devices'"),
        ({"microbatches": 0}, "microbatches is a whole number from 1 up, but got 0"),
        ({"microbatches": "4"}, 'microbatches must be a whole number.*but is "4"'),
        ({"replica_devices": 2}, "replica_devices must be a list"),
        ({"replica_devices": ["cuda:2", "cuda:3"]}, "entry in replica_devices must be a list"),
        ({"replica_devices": [["cuda:2", "cuda:3"]]}, r"must begin with its devices, \['cuda:0', 'cuda:1'\]"),
        ({"replica_devices": [["cuda:0", "cuda:1"], ["cuda:2"]]}, r"but one has \['cuda:2'\]"),
        ({"replica_devices": [["cuda:0", "cuda:1"], ["cuda:1", "cuda:0"]]}, "has 'cuda:1' in two stages"),
        ({"placement": {"encoder": "cuda:0", "decoder": "cuda:5"}}, "must begin with its devices"),
        ({"cuts": ["têtes.weight"]}, "cuts must be an object"),
        ({"cuts": {"w": "cuda:0"}}, "cut of 'w' must be a list"),
        ({"cuts": {"w": ["cuda:0"]}}, "Give two devices or more"),
        ({"cuts": {"w": ["cuda:0", "gpu"]}}, "cut of 'w' is wrong.*'gpu'"),
        ({"cuts": {"w": ["cuda:0", "meta"]}}, "cut of 'w' is 'meta'"),
        ({"estimate": {**CONTENT["estimate"], "timing": {}}}, 'estimate.timing lacks.*Delete "estimate"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        Plan.from_json(edited(**change))


@pytest.mark.parametrize("wrong", [{"replica_devices": 2}, {"replica_devices": [0, 1]}, {"cuts": ["w"]}], ids=str)
def test_a_wrong_type_by_hand_gets_an_example(wrong):
    with pytest.raises(TypeError, match=r"as in .*\[0, 1\]"):
        Plan({"": 0}, **wrong)


def test_any_damage_is_a_value_error_or_a_usable_plan():
    assert_any_damage_is_caught(TEXT)
