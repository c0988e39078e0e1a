"""Reads the one kernel in a PTX module."""

import math
import re
from collections import Counter
from typing import NamedTuple

_STATEMENT = re.compile(r"\s*(\{|\}|[\w$]+:(?!:)|[^;]+;)")
_OPERAND = re.compile(r"\[[^]]*\]|\{[^}]*\}|[^,\s][^,]*")
_FIRST_SHARED = _ALIGNMENT = 1024


class Register(NamedTuple):
    size: int
    """In bytes. A predicate has 1."""
    index: int


class Address(NamedTuple):
    base: Register | int
    offset: int
    coordinates: list


class Instruction(NamedTuple):
    text: str
    guard: Register | None
    is_negated: bool
    opcode: list[str]
    operands: list
    """Each is a Register, an Address, an integer's or a float's bits, a special register's name, None, or a list."""


class Kernel(NamedTuple):
    instructions: list[Instruction]
    registers: Counter
    """How many there are of each size."""
    parameters: int
    threads: int
    dynamic_shared: int
    """The address at which Triton's own buffers begin."""


def parse(ptx):
    """A label becomes the index of its instruction, a shared variable its address, and a parameter its position."""
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx, flags=re.M).partition(".section")[0]
    head, _, body = ptx.partition(".entry")[2].partition("{")
    parameters = re.findall(r"\w+_param_\d+", head)
    scopes, statements = [{name: i for i, name in enumerate(parameters)}], []
    registers, shared, tables = Counter(), _FIRST_SHARED, []
    outermost, label = scopes[0], None
    for text in _STATEMENT.findall(body):
        if text in "{}":
            scopes = [{}, *scopes] if text == "{" else scopes[1:]
        elif text.endswith(":"):
            scopes[0][label := text[:-1]] = len(statements)
        elif declared := re.match(r"\.reg\s*\.(?:pred|[a-z]+(\d+))\s+(.*);", text, re.S):
            size = int(declared[1] or 8) // 8
            for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", declared[2]):
                for suffix in range(int(count)) if count else [""]:
                    scopes[0][f"{name}{suffix}"] = Register(size, registers[size])
                    registers[size] += 1
        elif declared := re.match(r"\.shared \.align \d+ \.b(\d+) (\w+)\[(\d+)\]", text):
            scopes[0][declared[2]] = shared
            shared += math.ceil(int(declared[1]) // 8 * int(declared[3]) / _ALIGNMENT) * _ALIGNMENT
        elif text.startswith(".branchtargets"):
            tables.append((label, re.findall(r"\$\w+", text)))
        elif not text.startswith(".pragma"):
            statements.append((text[:-1].strip(), scopes))
    outermost |= {label: [outermost[target] for target in targets] for label, targets in tables}
    outermost["global_smem"] = shared
    instructions = [_instruction(*statement) for statement in statements]
    return Kernel(instructions, registers, len(parameters), int(re.search(r"\.reqntid (\d+)", head)[1]), shared)


def _instruction(text, scopes):
    def operand(word):
        word = word.strip()
        if word[0] == "[":
            place, _, coordinates = word[1:-1].partition(",")
            base, _, offset = place.partition("+")
            return Address(operand(base), int(offset or 0), operand(coordinates) if coordinates else [])
        if word[0] == "{" or "|" in word:
            return [operand(part) for part in re.split(r"[,|]", word.strip("{}"))]
        if re.fullmatch(r"-?\d\w*", word):
            return int(word[2:], 16) if word.startswith("0f") else int(word.rstrip("U"), 0)
        return None if word == "_" else next((scope[word] for scope in scopes if word in scope), word)

    negation, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+)\s+)?(\S+)(.*)", text, re.S).groups()
    operands = [operand(word) for word in _OPERAND.findall(rest)]
    return Instruction(" ".join(text.split()), guard and operand(guard), bool(negation), opcode.split("."), operands)
