import pytest

from rlcore.core.errors import UserError
from rlcore.core.files import write_json
from rlcore.formats.tokenizer import load_tokenizer


def test_a_tokenizers_own_code_is_not_run_and_the_error_names_the_setting(tmp_path):
    settings = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    write_json(settings, tmp_path / "tokenizer_config.json")
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    with pytest.raises(UserError, match=r"if you trust it, add model\.trust_remote_code=true"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()
