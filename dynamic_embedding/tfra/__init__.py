"""The names and arguments of TensorFlow Recommenders Addons (TFRA), as adapters over the core.

`de` re-exports them, and nothing in the core imports them. `docs/migration.md` lists them.
"""
