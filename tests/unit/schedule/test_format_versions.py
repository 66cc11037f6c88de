"""Stored schedules go through the migrations, and a later format version is refused."""

import json

import pytest

import lrshim
from lrshim.schedule import versions
from support.schedules import DATA, lengths

STORED = DATA / "stored"


@pytest.mark.parametrize("name", ["state-1.json", "adapter-1.pt", "carried-1.pt", "trainer-1"])
def test_each_stored_form_goes_through_the_migrations(name, monkeypatch):
    def noted(form, fields):
        forms.append(form)
        return fields

    forms = []
    monkeypatch.setattr(versions, "FORMAT_VERSION", 3)
    monkeypatch.setattr(versions, "MIGRATIONS", {1: noted, 2: lambda form, fields: noted("second", fields)})
    assert lrshim.read(STORED / name, batch_size=8).step == 300
    assert forms and set(forms[1::2]) == {"second"} and all(form.startswith("lrshim.") for form in forms[::2])


def test_a_later_version_is_refused():
    with pytest.raises(lrshim.CheckpointError, match=r"version 3.*Upgrade"):
        lrshim.read({**json.loads((STORED / "state-1.json").read_text()), "version": 3})


def test_a_stored_record_of_a_conversion_opens_whole():
    described = {"scheduler": "transformers.cosine", "settings": lengths(4, 24), "lr": 1e-3}
    state = lrshim.read(STORED / "trainer-converted-1", **described)
    assert (state.step, state.position, state.history_from) == (12, 10, 12)
