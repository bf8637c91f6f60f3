"""What surrounds a formula's expression: the "f(x) =" before it, and the parameters after it."""

from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula import names
from actfuse.activations.formula.tokens import BRACKETS, NAME, Reader, Token
from actfuse.activations.formula.tree import MAX_PARAMS, Node, has_param

Declared = dict[str, Node]  # each parameter's initial value, as a number


def skip_head(reader: Reader) -> None:
    """Skips "y =" or "GELU(x) =". After "f(z) =" the variable is z."""
    if not NAME.fullmatch(reader.token) or reader.token == "x":
        return
    if reader.peek(1) == "=":
        reader.index += 2
    elif (reader.peek(1), reader.peek(3), reader.peek(4)) == ("(", ")", "="):
        variable = reader.peek(2)
        reader.index += 5
        for index, token in enumerate(reader.tokens):
            if token.text == "x" != variable:
                reader.refuse(f"the variable is {variable[:40]!r}, not 'x'", token.at)
            if token.text == variable:
                reader.tokens[index] = token._replace(text="x")


def take_declarations(reader: Reader) -> Declared:
    """Reads the final "; a = 1, b = 2", and leaves the reader with just the expression."""
    start, end = reader.index, _expression_end(reader)
    reader.index = end
    declared: Declared = {}
    while reader.token:
        at = reader.at
        if not reader.take(";", ","):
            reader.expected("',' or the end (an initial value is a plain number)")
        name = reader.token
        if not (NAME.fullmatch(name) and reader.peek(1) == "="):
            reader.expected("a parameter's initial value, as in 'a = 0.5' (decimals take a point)")
        if not names.can_name_param(name) or name in declared:
            reader.refuse(f"the name {name[:40]!r} is already taken")
        if len(declared) == MAX_PARAMS:
            reader.refuse(f"a formula may have at most {MAX_PARAMS} parameters")
        reader.index += 2
        sign = -1.0 if reader.take("-", "+") == "-" else 1.0
        declared[name] = Node("number", value=sign * reader.number().value + 0.0, at=at)
    expression = [part for token in reader.tokens[start:end] for part in _split(token, declared)]
    reader.tokens, reader.index = [*expression, Token("", reader.tokens[end].at)], 0
    return declared


def _expression_end(reader: Reader) -> int:
    """The index of the first ";", or "," outside brackets, or else of the end."""
    depth = 0
    for index, (text, _) in enumerate(reader.tokens[reader.index :], reader.index):
        depth += (text in (*BRACKETS, "\\begin")) - (text in (*BRACKETS.values(), "\\end"))
        if text == ";" or (text == "," and depth <= 0):
            return index
    return len(reader.tokens) - 1


def _split(token: Token, declared: Declared) -> list[Token]:
    """ax, be^x and xe^x are products. Longer runs stay errors: asin(x) is not a * sin(x)."""
    name, params = token.text, declared or names.CUSTOMARY_PARAMS
    is_product = name == "xe" or (name[:-1] in params and name[-1] in "xe")
    if is_product and name not in params and not names.function_named(name):
        return [token._replace(text=name[:-1]), token._replace(text=name[-1])]
    return [token]


def initial_values(reader: Reader, tree: Node, declared: Declared) -> dict[str, float]:
    """Checks the declarations against the parameters that `tree` uses."""
    uses = [node for node in tree.walk() if node.op == "param"]
    used = {node.name for node in uses}
    for name, value in declared.items():
        if name not in used:
            reader.refuse(f"{name[:40]} has an initial value but is not used", value.at)
    undeclared = next((node for node in uses if node.name not in declared), None)
    if undeclared is None:
        return {name: value.value for name, value in declared.items()}
    if len(used) > 1:
        reader.refuse("with several parameters, each needs its initial value", undeclared.at)
    for node in tree.walk():  # it starts as the first built-in that takes it would, or else at 1
        if has_param(node.op) and node.args[1] == undeclared:
            return {undeclared.name: BUILT_IN[node.op].params["a"]}
    return {undeclared.name: 1.0}
