"""The `cnli-study compare` command: verdicts from the outputs of external evaluation code."""
