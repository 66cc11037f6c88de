"""Works out which commands a bash script would run, and with which words. It runs nothing.

tree-sitter finds the statements. Words are expanded from their text, since its grammar splits some of them
wrongly, as in `$a/$b/c`.
"""
