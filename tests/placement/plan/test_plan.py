"""`Plan`: its table and its stored form."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import abreast
from abreast import Plan

from helpers.placement import assert_any_damage_is_caught, mlp
from helpers.twins import sim

# Version 1 must stay readable for ever. Never edit this file: add another for a new version.
TEXT = Path(__file__).with_name("plan-v1.json").read_text(encoding="utf-8")


def test_version_1_is_read():
    plan = Plan.from_json(TEXT)
    assert plan.placement["decoder.1"] == torch.device("cuda:1")
    assert plan.recompute == ("encoder",)
    assert plan.peak_bytes == {"cuda:0": 9 * 10**9, "cuda:1": 4 * 10**9, "cpu": 8 * 10**8}
    assert plan.peak_bytes[torch.device("cuda", 1)] == 4 * 10**9
    assert json.loads(plan.to_json()) == json.loads(TEXT)


def test_the_table():
    assert str(Plan.from_json(TEXT)).splitlines() == [
        "Plan for training Translator([32, 128])",
        "device  memory                                peak   weights  FLOPs  holds",
        "cuda:0  [###############.....]       9 GB of 12 GB    400 MB    60%  encoder, decoder.0",
        "cuda:1  [##########..........]        4 GB of 8 GB    300 MB    39%  decoder.1",
        "cpu     [#...................]     800 MB of 16 GB     50 MB     1%  têtes",
        "Recomputed: encoder",
    ]
    assert '<progress value="0.750"' in Plan.from_json(TEXT)._repr_html_()
    by_hand = Plan({"<b>": 0, "head": "cpu"})
    assert str(by_hand) == "Plan, written by hand\nsim:0   <b>\ncpu     head"
    assert "&lt;b&gt;" in by_hand._repr_html_()


def test_round_trips():
    for plan in (abreast.plan(mlp(), torch.ones(2, 16), devices=sim(6)), Plan({"b": 1, "a": "cpu"}, recompute=["a"])):
        for other in (Plan.from_json(plan.to_json()), pickle.loads(pickle.dumps(plan))):
            assert (other, other.devices, str(other)) == (plan, plan.devices, str(plan))
    assert Plan({"a": 0}) != Plan({"a": 1})


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace(" 9000000000", " 9e9"),
        json.dumps(json.loads(TEXT), sort_keys=True).replace('"decoder.1": "cuda:1"', '"decoder.1": " CUDA: 1"'),
        json.dumps({**(content := json.loads(TEXT)), "placement": dict(reversed(content["placement"].items()))}),
    ],
    ids=["windows text", "utf-8 mark", "utf-16", "exponent", "sorted and retyped", "reordered"],
)
def test_other_tools_spellings_are_read(text):
    assert Plan.from_json(text) == Plan.from_json(TEXT)


def test_an_edited_plan_keeps_its_order_and_loses_its_estimate():
    plan = Plan.from_json(TEXT.replace('"encoder": "cuda:0"', '"encoder": "3"'))
    assert [str(device) for device in plan.devices] == ["cuda:0", "cuda:1", "cpu", "sim:3"]
    assert plan.peak_bytes == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[:200], r"not JSON \(.*line \d+"),
        ("", "not JSON, but empty"),
        (TEXT.replace('"cpu"\n', '"cpu",\n'), r"line 9.*near .*cpu.*no comma after a last item"),
        (TEXT.replace("4096", "null"), 'estimate.input_elements must be.*Delete "estimate"'),
        (TEXT.encode("latin-1"), "not JSON"),
        ("[]", "the file must be an object"),
        ("plan.json", r"Path\('plan.json'\).read_bytes"),
        ('{"encoder": 0}', r"Plan\(json.loads"),
        (TEXT.replace('"version": 1', '"version": 3'), "has version 3.*Upgrade"),
        (TEXT.replace('"version": 1', '"version": true'), "version must be a whole number"),
        (TEXT.replace('"placement"', '"placment"'), r"lacks \['placement'\] and has the unknown fields \['placment'\]"),
        (TEXT.replace('"decoder.0"', '"decoder.1"'), r"gives \['decoder.1'\] more than once"),
        (TEXT.replace('"têtes": "cpu"', '"têtes": "gpu"'), "entry for 'têtes'.*'gpu' is unknown"),
        (TEXT.replace('"têtes": "cpu"', '"têtes": null'), "entry for 'têtes'"),
        (TEXT.replace(" 9000000000", " -9"), "estimate.loads.cuda:0.peak_bytes must be a whole number"),
        (TEXT.replace('    "encoder"\n', "    3\n"), "each entry of recompute must be a string"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_damage_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        Plan.from_json(text)


def test_any_damage_is_a_value_error_or_a_usable_plan():
    assert_any_damage_is_caught(TEXT)
