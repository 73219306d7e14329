"""Data sets on the Hugging Face Hub, each at one commit."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import dataset_info, errors, hf_hub_download
from huggingface_hub.constants import REPOCARD_NAME

from rlcore.formats.hub import Repository, fetching


def commit_of_data_set(repository: Repository) -> str | None:
    """None if the Hub is out of reach, and no revision is asked for: the `datasets` library may still have a copy."""
    name, revision = repository.name, repository.revision
    with fetching(repository):
        try:  # by way of a file, because the cache then remembers the commit for a start without a network
            return Path(hf_hub_download(name, REPOCARD_NAME, repo_type="dataset", revision=revision)).parent.name
        except errors.RemoteEntryNotFoundError:
            return dataset_info(name, revision=revision).sha
        except errors.LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 403:
                raise
            if not revision:
                return None
            if re.fullmatch(r"[0-9a-f]{40}", revision):
                return revision
            raise


def load_from_hub(name: str, subset: str | None, commit: str | None) -> Any:
    """Its splits."""
    import datasets
    from datasets.packaged_modules.cache.cache import Cache

    builder = datasets.load_dataset_builder(name, subset, revision=commit)
    if commit and isinstance(builder, Cache):  # without the Hub, the library takes its newest copy, of any commit
        config, version = Path(builder.cache_dir).parts[-3:-1]
        if not Path(builder.cache_dir).with_name(commit).is_dir():
            raise ConnectionError("the data set is cached only at another commit")
        builder = Cache(
            repo_id=name, dataset_name=builder.dataset_name, config_name=config, version=version, hash=commit
        )
    builder.download_and_prepare()
    return builder.as_dataset()
