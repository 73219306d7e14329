import pytest

from rlcore.formats.hf_folder import fetch


@pytest.fixture(scope="session")
def smollm2():
    return fetch("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
