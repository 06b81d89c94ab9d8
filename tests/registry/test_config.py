import codecs
import shlex
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capsule_zoo import InputError
from capsule_zoo._base.yamlfiles import read_mapping, write_yaml
from capsule_zoo.registry.config import merge, parse_assignments, read_config, sections_from
from capsule_zoo.registry.options import convert_option, settings_from
from capsule_zoo.runs.request import command_words
from capsule_zoo.training.settings import TrainSettings

CLEAN = "routing:\n  name: dynamic\ntrain:\n  learning_rate: 0.001\n  batch_size: 10\n"


@pytest.mark.parametrize(
    "raw",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "  \n\n").encode(),
        CLEAN.replace("0.001", "1e-3").encode(),
        CLEAN.replace("0.001", "0,001").encode(),
        CLEAN.replace("10", "010").encode(),
        CLEAN.replace("_", "-").upper().encode(),
        b"routing: dynamic\ntrain.learning_rate: 1e-3\nbatch_size: 10\n",
    ],
)
def test_config_as_people_save_it_reads_like_a_clean_one(tmp_path, raw):
    (tmp_path / "my config é.yaml").write_bytes(raw)
    sections = read_config(tmp_path / "my config é.yaml")
    assert sections["routing"]["name"].lower() == "dynamic"
    expected = TrainSettings(learning_rate=0.001, batch_size=10)
    assert settings_from(TrainSettings, "train", sections["train"]) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train:\n  epochs: 1\n  Epochs: 2\n", "line 3.*twice"),
        ("train: !!python/object/apply:print [1]\n", "line 1.*constructor"),
        ("trian:\n  epochs: 1\n", "Did you mean 'train'"),
        ("train: 5\n", "holds options"),
        ("- 1\n", "no 'name: value'"),
        ("", "no 'name: value'"),
        ("format_version: 99\n", "format version 99.*Upgrade"),
        ("a:\n" + "- " * 1000, "YAML"),
        ("a: &a [*a]\n", "YAML"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12)),
            "more than 100,000 values",
        ),
    ],
    ids=range(10),
)
def test_bad_config_is_refused_by_file_and_cause(tmp_path, text, cause):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=f"bad.yaml.*{cause}"):
        read_config(tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (CLEAN.encode("utf-16"), "as UTF-8"),
        (("# été\n" + CLEAN).encode("cp1252"), "as UTF-8"),
        (CLEAN.replace("  ", "\t").encode(), "line 2.*tab"),
        (CLEAN.replace("  ", "\xa0\xa0").encode(), "line 2.*no-break space"),
    ],
)
def test_another_encoding_or_indentation_is_named(tmp_path, raw, cause):
    (tmp_path / "bad.yaml").write_bytes(raw)
    with pytest.raises(InputError, match=cause):
        read_config(tmp_path / "bad.yaml")


@pytest.mark.parametrize("text", ["yes", "2024-05-01", "010", "09", "0o17", "1_000", "12:30"])
def test_unquoted_names_stay_text(tmp_path, text):
    (tmp_path / "config.yaml").write_text(f"name: {text}\t\n")
    assert read_mapping(tmp_path / "config.yaml") == {"name": text}


@given(st.binary(max_size=60) | st.text("ab: \n-[]{}&*!|>?'\"#,1.", max_size=40).map(str.encode))
def test_any_bytes_give_a_config_or_a_clear_error(tmp_path, raw):
    (tmp_path / "fuzz.yaml").write_bytes(raw)
    try:
        assert isinstance(read_config(tmp_path / "fuzz.yaml"), dict)
    except InputError as error:
        assert "fuzz.yaml" in str(error)


_TRICKY = st.sampled_from(["1e-3", "010", "0x1f", "no", "null", "12:30", "2024-01-01", "1_000"])
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.recursive(_SCALARS | _TRICKY, lambda inner: st.lists(inner, max_size=3), max_leaves=8))
def test_written_values_read_back_unchanged(tmp_path, value):
    write_yaml(tmp_path / "config.yaml", {"value": value})
    assert read_mapping(tmp_path / "config.yaml") == {"value": value}


@pytest.mark.parametrize(
    ("typed", "annotation", "expected"),
    [
        ("3e-3", float, 0.003),
        ("0,5", float, 0.5),
        ("1e3", int, 1000),
        ("Yes", bool, True),
        ("false", bool, False),
        ("none", int | None, None),
        ("8,16", tuple[int, ...], (8, 16)),
        ("(1, 28, 28)", tuple[int, int, int], (1, 28, 28)),
        (8, tuple[int, ...], (8,)),
        ("0,5; 0,25", tuple[float, ...], (0.5, 0.25)),
        ("8;16", tuple[int, ...], (8, 16)),
        ("relu(a),b", list[str], ["relu(a)", "b"]),
        ("((1, 2), (3, 4))", tuple[tuple[int, int], ...], ((1, 2), (3, 4))),
        ("inf", int | float, float("inf")),
        ("[]", tuple[int, ...], ()),
        ("One_Cycle", Literal["one-cycle", "constant"], "one-cycle"),
    ],
)
def test_typed_text_becomes_the_annotated_value(typed, annotation, expected):
    value = convert_option(typed, annotation, "x")
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("typed", "annotation"),
    [
        ("2.5", int),
        ("1,000", int),
        ("nan", float),
        (True, int),
        ("maybe", bool),
        ("1,2", tuple[int, int, int]),
        ("[a, b", list[str]),
    ],
)
def test_text_of_another_type_is_refused(typed, annotation):
    with pytest.raises(InputError, match="section.x must be"):
        convert_option(typed, annotation, "section.x")


def test_swapping_a_component_drops_its_options_and_naming_it_again_does_not():
    saved = sections_from({"routing": {"name": "dynamic", "iterations": 5}})
    assert merge(saved, sections_from({"routing": "em"})) == {"routing": {"name": "em"}}
    assert merge(saved, sections_from({"routing": "Dynamic"}))["routing"]["iterations"] == 5


def test_set_splits_at_the_first_equals_sign():
    assert parse_assignments(["data.source = a=b.h5"]) == {"data.source": "a=b.h5"}
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_assignments(["routing.iterations"])


def test_command_spells_flags_where_there_are_any():
    asked = {"data": "my cube.h5", "routing": "em", "seed": 3, "frontend.channels": (8, 16)}
    assert shlex.join(command_words(sections_from(asked))) == (
        "--routing em --data 'my cube.h5' --seed 3 --set 'frontend.channels=[8, 16]'"
    )
