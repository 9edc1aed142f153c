"""Filters, which are checked against their limits as they are read."""

from nearkin.core import limits
from nearkin.core.expressions import FieldTest, Filter, Junction, Negation
from nearkin.core.wire.columns import read_column, write_column
from nearkin.core.wire.enums import OPERATOR
from nearkin.errors import InvalidArgument
from nearkin.v1 import filter_pb2


def write_filter(message: filter_pb2.Filter, where: Filter | None, depth: int = 1) -> None:
    limits.check("the depth of the filter", depth, limits.FILTER_DEPTH)
    match where:
        case None:
            pass
        case FieldTest(str(field), operator, values):
            message.test.field = field
            message.test.operator = OPERATOR.number(operator)
            write_column(message.test.values, values)
        case Negation(operand):
            write_filter(message.negated, operand, depth + 1)
        case Junction(kind, operands):
            for operand in operands:
                write_filter(getattr(message, kind).filters.add(), operand, depth + 1)
        case _:
            raise InvalidArgument(
                "where must be a filter such as col('price') < 50 or col('sold') == True, "
                f"not {limits.quoted(where)}"
            )


def read_filter(message: filter_pb2.Filter) -> Filter:
    nodes = values = 0

    def read(node: filter_pb2.Filter, depth: int) -> Filter:
        nonlocal nodes, values
        limits.check("the depth of the filter", depth, limits.FILTER_DEPTH)
        nodes = limits.check("the number of nodes in the filter", nodes + 1, limits.FILTER_NODES)
        kind = node.WhichOneof("node")
        if kind == "negated":
            return Negation(read(node.negated, depth + 1))
        if (kind == "all" or kind == "any") and (operands := getattr(node, kind).filters):
            return Junction(kind, tuple(read(operand, depth + 1) for operand in operands))
        operator = OPERATOR.name(node.test.operator)
        if operator is None:
            raise InvalidArgument("a filter needs a test with an operator, or other filters")
        column = read_column(node.test.values)
        values += column.size
        limits.check("the number of values in the filter", values, limits.FILTER_VALUES)
        return FieldTest(node.test.field, operator, column)

    return read(message, 1)
