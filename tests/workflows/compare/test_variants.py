import itertools
import shlex

import pytest

from capsule_zoo._base.errors import InputError
from capsule_zoo.workflows.compare.variants import Request, Variant, parse_vary


def request(*vary, **arguments):
    return Request({}, {}).updated(arguments, parse_vary(vary), None)


def test_flags_and_options_vary_in_every_combination():
    variants = request(
        "routing=dynamic, em", "routing.iterations=1,3", "batch-size=8"
    ).list_variants()
    assert variants[1].name == "routing=dynamic, routing.iterations=3, batch_size=8"
    assert [tuple(v.sections["routing"].values()) for v in variants] == [
        (name, passes) for name in ("dynamic", "em") for passes in "13"
    ]
    assert variants[3].sections["train"] == {"batch_size": "8", "seed": 0}


def test_values_may_hold_commas_in_brackets_or_be_left_unset():
    variants = request("frontend.channels=[8,16],(4,4),default").list_variants()
    found = [v.sections.get("frontend") for v in variants]
    assert found == [{"channels": "[8,16]"}, {"channels": "(4,4)"}, None]
    first, second = request("routing={name: dynamic, iterations: 5},uniform").list_variants()
    assert first.sections["routing"] == {"name": "dynamic", "iterations": 5}
    assert second.sections["routing"] == {"name": "uniform"}


def test_varied_files_share_the_seed_and_give_way_to_flags(tmp_path):
    for name, seed in (("a", 5), ("b", 9)):
        (tmp_path / f"{name}.yaml").write_text(f"seed: {seed}\nepochs: 7\nrouting: em")
    variants = request(f"config={tmp_path}/a.yaml,{tmp_path}/b.yaml", epochs=2).list_variants()
    assert [v.sections["train"] for v in variants] == [{"seed": 5, "epochs": 2}] * 2
    variants = request("routing=dynamic,uniform", config=tmp_path / "a.yaml").list_variants()
    assert variants[1].sections["routing"] == {"name": "uniform"}


@pytest.mark.parametrize(
    ("vary", "arguments", "message"),
    [
        (["routing"], {}, "expected KEY=A,B"),
        (["routing=em,"], {}, "expected KEY=A,B"),
        (["frontend.channels=[8,16"], {}, "expected KEY=A,B"),
        (["routing=em,EM"], {}, "each value once"),
        (["routing=em", "routing=dynamic"], {}, "given twice"),
        (["batch-size=1", "batch_size=2"], {}, "given twice"),
        (["rooting=em,dynamic"], {}, "Did you mean 'routing'"),
        (["seed=1,2"], {}, "--seeds"),
        (["routing=em,dynamic"], {"routing": "uniform"}, "also set elsewhere"),
        (["train.epochs=1,2"], {"epochs": 3}, "also set elsewhere"),
        (["epochs=1,2"], {"options": {"train.epochs": 3}}, "also set elsewhere"),
        (["epochs=1,2", "train.epochs=3,4"], {}, "also set elsewhere"),
    ],
)
def test_what_is_ambiguous_is_refused(vary, arguments, message):
    with pytest.raises(InputError, match=message):
        request(*vary, **arguments).list_variants()


def test_text_is_no_list_of_values():
    with pytest.raises(InputError, match="must be a list"):
        Request({}, {}).updated({}, {"routing": "em"}, None)


def test_each_variant_has_a_plain_folder_of_its_own():
    values = ["".join(v) for n in (1, 2, 3) for v in itertools.product("aA-_/.:% ", repeat=n)]
    folders = [Variant({"data": value}, {}).folder for value in values]
    assert len(set(folders)) == len(values)
    assert all(f.startswith("data") and f == f.lower() and "/" not in f for f in folders)


def test_the_command_keeps_files_flags_and_varied_values():
    asked = request("routing=em,default", data="my cube.h5", model="stack.yaml", inductive=True)
    assert shlex.split(asked.format_command())[2:] == [
        *("--model", "stack.yaml", "--data", "my cube.h5", "--set", "preprocess.inductive=true"),
        *("--vary", "routing=em,default", "--seeds", "3"),
    ]
