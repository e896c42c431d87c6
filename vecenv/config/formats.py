"""The version of the files in a run's folder."""

# Checkpoints and config files state it. Raise it when either gains or changes an entry, add the
# migration to train/saving/migrations.py, and keep a fixture of the new format in tests/fixtures.
RUN_FORMAT = 10
