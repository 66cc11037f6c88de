"""Works out which commands a bash script would run, and with which arguments, without running anything.

tree-sitter finds the statements. Words are expanded from their source text, since tree-sitter's grammar splits some of
them wrongly, as in `$a/$b/c`. A value that only running the script would reveal is an "unknown" (see `unknowns.py`).

`statements.py` is the entry point and walks the syntax tree. It hands each simple command to `commands.py`.
"""
