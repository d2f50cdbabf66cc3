import shutil
from datetime import datetime
from unittest import mock

import pytest

import corrsteer
from corrsteer.errors import InputError
from tests.projects import PACK
from tests.tiny_models import build_tiny_tokenizer

DATED_TEMPLATE = "<s> w{{ strftime_now('%d') }}{% for m in messages %} {{ m.content }}{% endfor %}"


def set_template_clock(day):
    clock = mock.Mock(now=lambda: datetime(2030, 5, day))
    return mock.patch("transformers.utils.chat_template_utils.datetime", clock)


def test_the_date_and_unrelated_model_files_do_not_change_a_build(
    workspace, synthetic_directory, capsys
):
    directory = shutil.copytree(synthetic_directory / "model", workspace.root / "model")
    tokenizer = build_tiny_tokenizer()
    tokenizer.chat_template = DATED_TEMPLATE
    tokenizer.save_pretrained(directory)
    workspace.update_settings({"model.id": "model", "task.chat": True, "variants": ["S"]})
    results, unpinned = [], set()
    for day in (21, 22):
        (directory / "notes.txt").write_text(f"day {day}")
        with set_template_clock(day):
            workspace.build(until="calibrate", pack=PACK)
            pack = corrsteer.load_pack(workspace.build_directory / "pack")
            results.append((pack.manifest.hash, pack.inputs(tokenizer, "w1")["input_ids"].tolist()))
            unpinned.add(tokenizer.apply_chat_template([{"content": "w1"}], tokenize=False))
    assert results[0] == results[1] and len(unpinned) == 2
    assert "\n0 fit examples to answer" in capsys.readouterr().err
    assert pack.decoding["eos_token_id"] == [2]
    with pytest.raises(InputError, match="chat_template"):
        pack.inputs(build_tiny_tokenizer(), "w1")
