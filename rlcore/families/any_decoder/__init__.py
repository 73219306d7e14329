"""A model that no family describes, run as transformers' own module. transformers is imported only when one is used."""
