"""The API reference matches the docstrings, and those cover every public name."""

import build_reference
import public_api

from pyro_models import layers


def test_reference_is_current():
    stored = {page.name: page.read_text("utf-8") for page in build_reference.FOLDER.glob("*.md")}
    assert stored == build_reference.pages(), "Run `make docs`."


def test_every_public_name_has_a_docstring():
    assert public_api.undocumented() == []


def test_a_lost_docstring_is_noticed(monkeypatch):
    method = public_api.definition(layers.MADE.generate)
    monkeypatch.setattr(method, "body", method.body[1:])
    assert "pyro_models.layers.MADE.generate" in public_api.undocumented()
