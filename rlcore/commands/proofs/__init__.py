"""The commands that prove something before a run: `verify` a model, `rehearse` a recipe, `selftest` an installation."""
