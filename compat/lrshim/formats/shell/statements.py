"""Evaluates a bash script by walking its syntax tree."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from lrshim.errors import CheckpointError
from lrshim.formats.shell import children, cluster, lexing
from lrshim.formats.shell.commands import Commands
from lrshim.formats.shell.conditions import Test, any_of, match_status, negated
from lrshim.formats.shell.context import LINE
from lrshim.formats.shell.flow import Action
from lrshim.formats.shell.lexing import DOCUMENT, UnreadableError
from lrshim.formats.shell.memory import FUNCTION, Memory
from lrshim.formats.shell.streams import Redirect
from lrshim.formats.shell.unknowns import ARGUMENTS, MARK, Status, UnknownWords, is_known

_SIMPLE = ("command", "variable_assignment", "variable_assignments", "declaration_command", "unset_command")
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
#: Nodes that lrshim parses again from their text, so a syntax error that tree-sitter sees inside them is ignored.
_READ_FROM_TEXT = (*_SIMPLE, "test_command")
#: tree-sitter's grammar takes the rest of the line for part of a comment in backticks, so those are removed first.
_COMMENT_IN_BACKTICKS = re.compile(r"`#[^`\n]*`")
_ESCAPED_BLANK = re.compile(rb"[ \t]*\\[ \t]+(?:#[^\n]*)?\n")


def followed(text: str, path: Path | None, environment: Mapping[str, str]) -> Commands:
    """Evaluate a script, and return the shell at its end. `path` is None for a command that was typed."""
    memory = Memory(environment)
    memory.update(dict.fromkeys(("0", "BASH_SOURCE"), str(path.absolute()) if path else "bash"))
    shell = Commands(memory, [Path(), *([path.parent] if path else [])], lambda *arguments: Script(*arguments).run())
    text = MARK.sub("\ufffd", text)
    children.export_for_job(shell, cluster.job_variables(text, {}))
    try:
        with shell.flow.subshell():
            shell.run_text(text, f"line {LINE}" if path else "the command")
    except RecursionError:
        raise CheckpointError(
            "The script nests more deeply than lrshim follows.", "Cut it down to the launch."
        ) from None
    return shell


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def _text(node: Node) -> str:
    return (node.text or b"").decode()


def _statements(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.is_named and node.type != "comment"]


def _sides(node: Node) -> tuple[Node, Node]:
    """Return the statements on the two sides of `&&` or `||`."""
    found = _statements(node.children)
    if len(found) != 2:
        raise UnreadableError
    return found[0], found[1]


def _between(node: Node, first: str, *last: str) -> list[Node]:
    """Return a node's statements after the keyword `first`, up to the next of the keywords `last`."""
    kinds = [child.type for child in node.children]
    start = kinds.index(first) + 1
    stop = next((index for index in range(start, len(kinds)) if kinds[index] in last), len(kinds))
    return _statements(node.children[start:stop])


class Script:
    """The evaluator of one piece of source: a file, or the text given to `eval` or `$(...)`.

    A node of the syntax tree is run by the method named after its type, such as `_if_statement`.
    """

    def __init__(self, shell: Commands, text: str, name: str) -> None:
        self.shell, self.flow, self.expander, self.name = shell, shell.flow, shell.expander, name
        shell.memory.charge_work(200 + len(text))
        self.source = (_COMMENT_IN_BACKTICKS.sub("", text) + "\n\n").encode(errors="replace")

    def run(self) -> Status:
        root = _parser().parse(self.source).root_node
        return self._run_all([root] if root.is_error else root.children)

    def _place(self, line: int) -> str:
        return self.name.replace(LINE, str(line + 1))

    def _run_all(self, nodes: Sequence[Node]) -> Status:
        status: Status = True
        for index, node in enumerate(nodes):
            if index + 1 < len(nodes) and nodes[index + 1].type == "&":
                self.shell.streams.in_subshell(partial(self._run, node))
                status = True
            elif node.is_named and node.type != "comment":
                status = self._run(node)
        return status

    def _run(self, node: Node, more_words: str = "") -> Status:
        """Run one statement. `more_words` are words after a redirection, which belong to the statement's command."""
        self.shell.memory.charge_work(60)
        try:
            if node.type in _SIMPLE:
                status = self._run_simple_command(node, more_words)
            elif node.type not in _READ_FROM_TEXT and any(c.is_error or c.is_missing for c in node.children):
                raise UnreadableError
            else:
                handler: Callable[[Node], Status] | None = getattr(self, "_" + node.type, None)
                if handler is None:
                    raise UnreadableError
                status = handler(node)
        except UnreadableError:
            error = next((child for child in node.children if child.is_error or child.is_missing), node)
            line = self.shell.memory.unknowns.shown(_text(error).partition("\n")[0])
            raise CheckpointError(
                f"lrshim cannot follow {self._place(error.start_point.row)}, at `{line:.60}`.",
                "If bash can, give the launch's own words to `lrshim check CHECKPOINT -- COMMAND`, or a copy without "
                "that line.",
            ) from None
        self.shell.set_status(status)
        return status

    def _run_simple_command(self, node: Node, more_words: str) -> Status:
        text, at, redirects = b"", node.start_byte, []
        for child in node.children:
            if child.type in _REDIRECTS:
                redirect, words = self._redirect(child)
                text, at = text + self.source[at : child.start_byte] + words.encode(), child.end_byte
                redirects += redirect
        lines = lexing.lines(f"{(text + self.source[at : node.end_byte]).decode()} {more_words}")
        ends_in_a_blank = bool(_ESCAPED_BLANK.match(self.source, node.end_byte))

        def run() -> Status:
            status: Status = True
            for words in lines:
                is_cut = words[-1].endswith(("\\ ", "\\\t")) or (ends_in_a_blank and words is lines[-1])
                status = self.shell.run(
                    words, self._place(node.start_point.row), self._place(node.end_point.row), is_cut
                )
            return status

        return self.shell.streams.redirected(redirects, run)

    def _redirect(self, node: Node) -> tuple[list[Redirect], str]:
        """Return a node's redirections, and the command's own words that tree-sitter has put inside that node."""
        descriptor = node.child_by_field_name("descriptor")
        operator = next((child for child in node.children if not child.is_named), None)
        if operator is None:
            raise UnreadableError
        if node.type == "heredoc_redirect":
            inner = [self._redirect(child) for child in node.children if child.type in _REDIRECTS]
            words = [*map(_text, node.children_by_field_name("argument")), *(words for _, words in inner)]
            return [Redirect("<<", self._here_document_text(node)), *(r for some, _ in inner for r in some)], " ".join(
                words
            )
        target, *words = lexing.words(self.source[operator.end_byte : node.end_byte].decode()) or [""]
        if descriptor and _text(descriptor) not in ("0", "1"):
            return [], " ".join(["", *words])
        return [Redirect(operator.type, self.expander.text(target))], " ".join(["", *words])

    def _here_document_text(self, node: Node) -> str:
        parts = {child.type: child for child in node.children}
        if not parts.keys() >= {"heredoc_start", "heredoc_body", "heredoc_end"}:
            raise UnreadableError
        start, end = (self.source.rfind(b"\n", 0, parts[k].start_byte) + 1 for k in ("heredoc_body", "heredoc_end"))
        text = self.source[start:end].decode()
        text = re.sub(r"(?m)^\t+", "", text) if "<<-" in parts else text
        return text if re.search(r"""['"\\]""", _text(parts["heredoc_start"])) else self.expander.text(text, DOCUMENT)

    def _redirected_statement(self, node: Node) -> Status:
        found = [child for child in node.children if child.type in _REDIRECTS]
        body = node.child_by_field_name("body")

        def redirected(statement: Node | None) -> Status:
            # tree-sitter attaches a redirection to a whole list, where bash applies it to the last command.
            if statement and statement.type == "list":
                return self._list(statement, redirected)
            if statement and statement.type == "pipeline":
                return self._pipeline(statement, redirected)
            each = [self._redirect(child) for child in found]
            words = " ".join(words for _, words in each)
            action: Action = partial(self._run, statement, words) if statement else self.shell.streams.pass_through
            status = self.shell.streams.redirected([redirect for some, _ in each for redirect in some], action)
            if statement and statement.type in _SIMPLE and _ESCAPED_BLANK.match(self.source, node.end_byte):
                self.shell.cut_after(self._place(node.end_point.row))
            return status

        # A pipe, `&&` or `||` after a here-document's opening, on the same line, is inside the here-document's node.
        for child in found:
            if piped := next((part for part in child.children if part.type == "pipeline"), None):
                return self.shell.streams.piped(
                    [partial(redirected, body), *(partial(self._run, n) for n in _statements(piped.children))]
                )
            if (right := child.child_by_field_name("right")) and (operator := child.child_by_field_name("operator")):
                return self._run_and_or(redirected(body), operator.type, partial(self._run, right))
        return redirected(body)

    def _file_redirect(self, node: Node) -> Status:
        return self.shell.streams.redirected(self._redirect(node)[0], self.shell.streams.pass_through)

    def _run_and_or(self, left: Status, operator: str, right: Action) -> Status:
        if operator == "&&":
            return self.flow.branch(left, right, lambda: False)
        return self.flow.branch(left, lambda: True, right)

    def _list(self, node: Node, run_last: Callable[[Node], Status] | None = None) -> Status:
        left, right = _sides(node)
        operator = next(child.type for child in node.children if child.type in ("&&", "||"))
        if left.type == "list" and operator == "||" and any(child.type == "&&" for child in left.children):
            # `a && b || c` is an if with an else, where only one of b and c runs unless b fails.
            test, then = _sides(left)
            otherwise = partial(run_last or self._run, right)
            return self.flow.branch(
                self._run(test), lambda: self._run_and_or(self._run(then), "||", otherwise), otherwise
            )
        return self._run_and_or(self._run(left), operator, partial(run_last or self._run, right))

    def _pipeline(self, node: Node, run_last: Callable[[Node], Status] | None = None) -> Status:
        *first, last = _statements(node.children)
        return self.shell.streams.piped(
            [*(partial(self._run, one) for one in first), partial(run_last or self._run, last)]
        )

    def _negated_command(self, node: Node) -> Status:
        return negated(self._run_all(node.children))

    def _subshell(self, node: Node) -> Status:
        return self.shell.streams.in_subshell(partial(self._run_all, node.children))

    def _compound_statement(self, node: Node) -> Status:
        return (
            self._run_arithmetic(_text(node)[2:-2]) if node.children[0].type == "((" else self._run_all(node.children)
        )

    def _do_group(self, node: Node) -> Status:
        return self._run_all(node.children)

    def _run_arithmetic(self, written: str) -> Status:
        value = self.expander.number(written)
        return value != "0" if is_known(value) else value

    def _test_command(self, node: Node) -> Status:
        text = _text(node)
        if text.startswith("(("):
            return self._run_arithmetic(text[2:-2])
        is_extended = text.startswith("[[")
        words = lexing.words(text, brackets_nest=False)
        if words[0] not in ("[", "[[") or words[-1] not in ("]", "]]"):
            return self.shell.memory.unknowns.from_cause(f"the test on {self._place(node.start_point.row)}")
        inner = words[1:-1] if is_extended else self.expander.words(words[1:-1])
        return Test(self.expander, self.shell.disk, is_extended).status(inner)

    def _function_definition(self, node: Node) -> Status:
        name, body = (node.child_by_field_name(field) for field in ("name", "body"))
        assert name and body
        self.shell.memory[FUNCTION + _text(name)] = (partial(self._run, body),)
        return True

    def _if_statement(self, node: Node) -> Status:
        later = [child for child in node.children if child.type in ("elif_clause", "else_clause")]

        def clause(clauses: list[Node]) -> Status:
            if not clauses:
                return True
            first = clauses[0]
            if first.type == "else_clause":
                return self._run_all(first.children)
            if any(child.is_error or child.is_missing for child in first.children):
                raise UnreadableError
            condition = self._run_all(_between(first, first.children[0].type, "then"))
            then = _between(first, "then", "elif_clause", "else_clause")
            return self.flow.branch(condition, partial(self._run_all, then), partial(clause, clauses[1:]))

        return clause([node, *later])

    def _case_statement(self, node: Node) -> Status:
        kinds = [child.type for child in node.children]
        subject = self.expander.text(
            self.source[node.children[0].end_byte : node.children[kinds.index("in")].start_byte].decode().strip()
        )

        def item(items: list[Node]) -> Status:
            if not items:
                return True
            if any(child.type in (";&", ";;&") or child.is_error for child in items[0].children):
                raise UnreadableError
            patterns = (self.expander.pattern(_text(value)) for value in items[0].children_by_field_name("value"))
            condition = any_of([match_status(subject, pattern, self.expander) for pattern in patterns])
            return self.flow.branch(
                condition, partial(self._run_all, _between(items[0], ")")), partial(item, items[1:])
            )

        return item([child for child in node.children if child.type == "case_item"])

    def _while_statement(self, node: Node) -> Status:
        keyword = node.children[0].type
        test = partial(self._run_all, _between(node, keyword, "do_group"))
        return self.flow.loop(
            test if keyword == "while" else lambda: negated(test()), partial(self._run, node.children[-1])
        )

    def _c_style_for_statement(self, node: Node) -> Status:
        header = _text(node).partition("((")[2]
        parts = header[: lexing.closing(header, 0, ")")].split(";")
        if len(parts) != 3:
            raise UnreadableError

        def body() -> Status:
            self.flow.catch_jump("continue", partial(self._run, node.children[-1]))
            return self._run_arithmetic(parts[2])

        self._run_arithmetic(parts[0])
        return self.flow.loop(partial(self._run_arithmetic, parts[1].strip() or "1"), body)

    def _for_statement(self, node: Node) -> Status:
        memory, name = self.shell.memory, _text(node.children[1])
        values, body = node.children_by_field_name("value"), partial(self._run, node.children[-1])
        written = self.source[values[0].start_byte : values[-1].end_byte].decode() if values else f'"${ARGUMENTS}"'
        if node.children[0].type != "for":
            raise UnreadableError

        def once(item: str) -> Status:
            memory[name] = str(item)
            return self.flow.catch_jump("continue", body).status

        def each() -> Status:
            for item in list(self.expander.items(lexing.words(written))):
                if isinstance(item, UnknownWords):
                    self.flow.repeat_unknown_times(item, partial(once, item))
                else:
                    once(item)
            return True

        return self.flow.catch_jump("break", each).status
