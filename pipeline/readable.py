"""IR for people, in two forms that give each value the same name. Neither changes the module.

`named` is real MLIR. `view` leaves out what a reader can do without, and does not parse:

    %load = "kern.load"(%arg0, %index, %mask) : (!kern.ptr<f32>, index, i1) -> f32
    %load = kern.load %arg0[%lane + %program*100] if %mask       // f32 along 0
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pipeline import ir, symbolic
from pipeline.analysis.uniformity import Uniformity
from pipeline.errors import InvalidIRError

_LONGEST_IN_PLACE = 60  # a longer index keeps its own line
_LAST_COMMENT_COLUMN = 72
# Attributes whose value says more than the op's name, and follows it.
_DETAILS = ("fn", "target", "kind", "symbol", "predicate")
_NUMBERS = ("number", "dim", "axis")  # likewise, where no operand can be mistaken for one
RELATIONS = {"eq": "==", "ne": "!=", "slt": "<", "sle": "<=", "sgt": ">", "sge": ">="}
_MARKS = {"message": '"{}"'} | dict.fromkeys(("map", "limits", "grid", "kern.grid"), "[{}]")
_HIDDEN = ("function_type", "operandSegmentSizes", "pure", "varies")
_STEMS = {"program_id": "program", "get_program_id": "program", "make_range": "lane", "for": "loop"}
_STRING_OR_VALUE = re.compile(r'"(?:[^"\\]|\\.)*"|%[\w$.-]+')


def named(module: ir.Module, locations: bool = False, **flags: bool) -> str:
    """The module as MLIR, with `%lane` for `%3`. `flags` are those of `ir.text`."""
    # MLIR takes a value's name from its location, so the names go on a copy.
    copy = module.operation.clone(ip=False)
    for top in ir.ops(ir.body(copy)):
        for value, name in _names(top).items():
            op = ir.definition(value)
            if op is None:
                value.set_location(ir.source_location(name))
            elif op.name == "arith.constant":
                op.location = ir.mlir.Location.unknown()  # MLIR then names it after its value
            else:
                op.location = ir.source_location(name.partition("#")[0])
    text = ir.text(copy, use_name_loc_as_prefix=True, **flags)
    if not locations:
        return text
    # The original has the true locations, and mentions the same values in the same order.
    names = (token for token in _STRING_OR_VALUE.findall(text) if token[0] == "%")
    located = ir.text(module, locations=True, **flags)
    return _STRING_OR_VALUE.sub(lambda t: next(names) if t[0][0] == "%" else t[0], located)


def view(module: ir.Module) -> str:
    """The module for reading only."""
    heading = "// For reading only: this text does not parse.\n"
    return heading + "".join(f"{text}\n" for text, _ in lines(module))


def lines(module: ir.Module) -> Iterator[tuple[str, ir.Location]]:
    """The lines of the view, each with the location of its op."""
    for top in ir.ops(module.body):
        rows = list(_View(top).rows(top, ""))
        widths = [len(code) for code, comment, _ in rows if comment]
        column = max((width for width in widths if width <= _LAST_COMMENT_COLUMN), default=0)
        for code, comment, op in rows:
            yield f"{code:{column}}  // {comment}" if comment else code, op.location


# Names


def _names(top: ir.Op) -> dict[ir.Value, str]:
    """A name for each value in a function: its stem, and a number if that is taken."""
    names: dict[ir.Value, str] = {}
    taken: Counter[str] = Counter()

    def fresh(stem: str) -> str:
        taken[stem] += 1
        return stem if taken[stem] == 1 else f"{stem}_{taken[stem] - 1}"

    for op in (top, *ir.walk(top)):
        if count := len(op.results):
            name = fresh(_stem(op, top))
            names |= {v: f"{name}#{n}" if count > 1 else name for n, v in enumerate(op.results)}
        for block in ir.blocks(op):
            for n, argument in enumerate(block.arguments):
                stem = ("carried" if n else "i") if op.name == "scf.for" else "x"
                names[argument] = fresh(f"arg{n}" if op == top else stem)
    return names


def _stem(op: ir.Op, top: ir.Op) -> str:
    last, detail = op.name.rpartition(".")[2], _detail(op)[1]
    if last == "axis" or (last == "lane" and len(ir.get(top, "tile", ())) > 1):
        return f"{last}{detail}"
    if "predicate" in op.attributes or last == "andi":
        users = (use.owner.operation.name for use in op.results[0].uses)
        if any(name.endswith((".load", ".store")) for name in users):
            return "mask"
    if op.name == "host.call":
        return re.sub(r"^\w+\._*|\..*", "", detail) or last
    if isinstance(detail, str) and detail.isidentifier():
        return re.sub(r"^__nv_(.*?)f?$", r"\1", detail)
    if op.name.startswith("arith."):
        return re.sub(r"(imumf|[su]?i|f)$", "", last)  # such as "add" for both addi and addf
    return _STEMS.get(last, last)


def _detail(op: ir.Op) -> tuple[str, Any]:
    keys = _DETAILS + _NUMBERS if op.name == "kern.axis" or not len(op.operands) else _DETAILS
    key = next((key for key in keys if key in op.attributes), "")
    return key, ir.predicate(op) if op.name in ("arith.cmpi", "arith.cmpf") else ir.get(op, key)


# The view


class _View:
    """Writes one function."""

    def __init__(self, top: ir.Op) -> None:
        self.top, self.device = top, ir.get(top, "device")
        self.texts = {value: f"%{name}" for value, name in _names(top).items()}
        self.varies = None
        if top.name == "kern.func":
            with suppress(InvalidIRError):  # a pass will say what is wrong with the kernel
                self.varies = Uniformity(top)

    def rows(self, op: ir.Op, indent: str) -> Iterator[tuple[str, str, ir.Op]]:
        """The code and the comment of each line of `op`."""
        if in_place := self._in_place(op):
            self.texts[op.result] = in_place
            return
        blocks = ir.blocks(op)
        if op == self.top and "sym_name" in op.attributes and blocks:
            yield from ((code, "", op) for code in self._heading(op))
        elif len(op.operands) or op.name not in ("scf.yield", "tt.return"):
            code = self._code(op)
            if count := len(op.results):
                code = f"{self.texts[op.results[0]].replace('#0', f':{count}')} = {code}"
            opening = self._opening(op, blocks[0]) if blocks else ""
            yield indent + code + opening, self._comment(op), op
        for number, block in enumerate(blocks):
            if number:
                between = "} else" if op.name == "scf.if" else "}"
                yield indent + between + self._opening(op, block), "", op
            for inner in ir.ops(block):
                yield from self.rows(inner, indent + "  ")
        if blocks:
            yield indent + "}", "", op

    def _in_place(self, op: ir.Op) -> str | None:
        """The text that stands for an op's result, if the op needs no line."""
        if op.name == "arith.constant":
            number = ir.get(op, "value")
            is_short = isinstance(number, float) and ir.type_of(op.result) != "f64"
            return spelt(float(f"{number:.7g}") if is_short else number)
        if op.name == "graph.constant" and self._type(op.result).endswith("[]"):
            return spelt(ir.get(op, "value"))
        if op.name == "tt.splat" and ir.constant_of(op.operands[0]) is not None:
            return self.texts.get(op.operands[0])
        if op.name == "kern.index" and len(text := self._code(op)) <= _LONGEST_IN_PLACE:
            return text
        return None

    def _heading(self, op: ir.Op) -> Iterator[str]:
        attributes = _attributes(op)
        yield f"{op.name} @{attributes.pop('sym_name')}"
        facts = attributes.pop("facts", None) or attributes.pop("arg_attrs", ())
        for key, value in attributes.items():
            yield f"    {key} = " + re.sub(r"\ba(\d+)\b", r"%arg\1", spelt(value))
        for number, argument in enumerate(ir.body(op).arguments):
            known = f" {spelt(facts[number])}" if number < len(facts) and facts[number] else ""
            yield f"    {self.texts[argument]}: {self._type(argument)}{known}"
        yield "{"

    def _opening(self, op: ir.Op, block: ir.Block) -> str:
        arguments = ", ".join(f"{self.texts[x]}: {self._type(x)}" for x in block.arguments)
        return f" ({arguments}) {{" if arguments and op.name != "scf.for" else " {"

    def _code(self, op: ir.Op) -> str:
        given = [self.texts.get(value, "%outer") for value in op.operands]
        attributes, (key, detail) = _attributes(op), _detail(op)
        attributes.pop(key, None)
        words = ", ".join(given)
        match op.name:
            case "kern.index":
                terms = [x if re.fullmatch(r"[%\w#]+", x) else f"({x})" for x in given]
                return re.sub(r"\bv(\d+)\b", lambda v: terms[int(v[1])], attributes["expr"])
            case "arith.cmpi" if detail in RELATIONS:
                detail, words = "", f" {RELATIONS[detail]} ".join(given)
            case "kern.load" | "kern.store":
                detail = "" if detail == "unique" else detail
                words = ", ".join([f"{given[0]}[{given[1]}]", *given[3:]])
                words += f" if {given[2]}" if given[2] != "true" else ""
            case "kern.axis":
                words = f"of size {words}"
            case "scf.for":
                counter, *carried = (self.texts[value] for value in ir.body(op).arguments)
                starts = ", ".join(f"{x} = {start}" for x, start in zip(carried, given[3:]))
                words = f"{counter} = {given[0]} to {given[1]} step {given[2]}"
                words += f" iter_args({starts})" if starts else ""
            case "host.launch":
                scalars = [attributes.pop("scalars")] if "scalars" in attributes else []
                words = f"@{attributes.pop('kernel')}({', '.join(given + scalars)})"
            case "host.call":
                args, kwargs = json.loads(attributes.pop("arguments"))
                listed = [_argument(x, given) for x in args]
                listed += [f"{name}={_argument(x, given)}" for name, x in kwargs.items()]
                detail, words = "", f"{detail}({', '.join(listed)})"
        parts = op.name, detail, words, spelt(attributes) if attributes else None
        return " ".join(str(part) for part in parts if part not in (None, ""))

    def _comment(self, op: ir.Op) -> str:
        """Each result's type and axes; just once if all are alike."""
        notes = [self._type(value) + self._axes(value) for value in op.results]
        return "; ".join(notes if len(set(notes)) > 1 else notes[:1])

    def _axes(self, value: ir.Value) -> str:
        if self.varies is None:
            return ""
        axes = ", ".join(map(str, sorted(self.varies[value])))
        return f" along {axes}" if axes else " uniform"

    def _type(self, value: ir.Value) -> str:
        """A buffer shows its strides and its device only where they are unusual."""
        text = ir.type_of(value)
        if found := re.fullmatch(r'!host.buffer<"(.*)", "(.*)", (.*), "(.*)">', text):
            sizes, strides, dtype, device = found.groups()
            is_dense = strides == symbolic.join(symbolic.dense_strides(symbolic.parse_list(sizes)))
            text = f"buffer {dtype}[{sizes}]" + ("" if is_dense else f" strides [{strides}]")
            return text if device == self.device else f"{text} on {device}"
        if found := re.fullmatch(r'!graph.tensor<"(.*)", (.*)>|tensor<((?:\d+x)+)(.*)>', text):
            sizes = found[1] or ", ".join((found[3] or "").split("x")[:-1])
            text = f"{found[2] or found[4]}[{sizes}]"
        return re.sub(r'!\w+\.|"', "", text)


def _attributes(op: ir.Op) -> dict[str, Any]:
    """Those that are worth showing: an empty one, or a flag that is not set, is not."""
    shown = {}
    for key, attribute in op.attributes.items():
        value = ir.python(attribute)
        is_unset = value in ("", (), {}) or str(value).endswith("<none>")
        if key not in _HIDDEN and not is_unset and not (key == "aliases" and set(value) == {-1}):
            shown[key] = _MARKS.get(key, "{}").format(value) if isinstance(value, str) else value
    return shown


def spelt(value: Any) -> str:
    """The text of an attribute's value, or of a pass's option."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {spelt(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(spelt, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _argument(value: Any, operands: list[str]) -> str:
    """One of a `host.call`'s arguments, as Python would have it."""
    if isinstance(value, list):
        return f"[{', '.join(_argument(item, operands) for item in value)}]"
    if isinstance(value, dict) and len(value) == 1:
        ((kind, inner),) = value.items()
        return operands[inner] if kind == "operand" else str(inner)
    return repr(value)
